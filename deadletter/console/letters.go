package console

import (
	"context"
	"net/http"

	"github.com/parcelflow/waybill/deadletter"
)

func (r *request) list(ctx context.Context, db *database) (deadletter.Listing, error) {
	filter, err := r.filter()
	if err != nil {
		return deadletter.Listing{}, err
	}
	page, err := r.page()
	if err != nil {
		return deadletter.Listing{}, err
	}
	return db.registry.List(ctx, r.user.Actor, filter, page)
}

func lettersPage(w http.ResponseWriter, r *request) error {
	sections, err := readEach(r, r.list)
	if err != nil {
		return err
	}
	filter, err := r.filter()
	if err != nil {
		return err
	}
	return render(w, http.StatusOK, "letters.html", struct {
		frame
		Filter   deadletter.Filter
		State    string
		Sections []section[deadletter.Listing]
	}{r.frame("Letters", "letters"), filter, r.state(), sections})
}

func (r *request) trail(ctx context.Context, db *database) (deadletter.Trail, error) {
	page, err := r.page()
	if err != nil {
		return deadletter.Trail{}, err
	}
	return db.registry.Trail(ctx, r.user.Actor, r.tenant(), page)
}

func auditPage(w http.ResponseWriter, r *request) error {
	sections, err := readEach(r, r.trail)
	if err != nil {
		return err
	}
	return render(w, http.StatusOK, "audit.html", struct {
		frame
		Sections []section[deadletter.Trail]
	}{r.frame("Audit trail", "audit"), sections})
}
