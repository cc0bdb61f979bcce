package console

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/parcelflow/waybill/deadletter"
)

func getOverview(r *request) ([]section[status], error) {
	return readEach(r, func(ctx context.Context, db *database) (status, error) {
		return db.status(ctx, r.user.Actor, r.tenant())
	})
}

const maxShownGroups = 25

type overview struct {
	frame
	Sections []section[status]
	// Unread names the databases that the totals leave out.
	Unread []string

	Quarantined, Retrying, Waiting int64
	StuckTenants                   int64
	Oldest                         time.Duration
	Groups                         []group
	MoreGroups                     int64
	Chart                          chart
}

type group struct {
	deadletter.Group
	Database string
	Age      time.Duration
}

func overviewPage(w http.ResponseWriter, r *request) error {
	sections, err := getOverview(r)
	if err != nil {
		return err
	}
	o := overview{frame: r.frame("Overview", "./"), Sections: sections}
	stuck := map[string]bool{}
	var failures []deadletter.Failures
	for _, s := range sections {
		if s.Data == nil {
			o.Unread = append(o.Unread, s.Database)
			continue
		}
		letters := s.Data.Letters
		o.Quarantined += letters.Quarantined
		o.Retrying += letters.Retrying
		o.Waiting += letters.Waiting
		failures = append(failures, letters.Failures...)
		for _, g := range letters.Groups {
			age := letters.At.Sub(g.Oldest)
			if g.State == deadletter.Quarantined {
				stuck[g.Tenant], o.Oldest = true, max(o.Oldest, age)
			}
			// What only waits behind another letter is no problem of its own.
			if g.Cause != deadletter.Behind {
				o.Groups = append(o.Groups, group{g, s.Database, age})
			}
		}
	}
	slices.SortStableFunc(o.Groups, func(a, b group) int { return a.Compare(b.Group) })
	if len(o.Groups) > maxShownGroups {
		o.Groups, o.MoreGroups = o.Groups[:maxShownGroups], int64(len(o.Groups)-maxShownGroups)
	}
	delete(stuck, "")
	o.StuckTenants, o.Chart = int64(len(stuck)), drawChart(failures)
	return render(w, http.StatusOK, "overview.html", o)
}

// chart is a bar for each hour, in a box 10 wide per bar and 100 high.
type chart struct {
	Bars        []bar
	Total, Peak int64
}

type bar struct {
	deadletter.Failures
	X, Y, Height int64
}

func drawChart(failures []deadletter.Failures) (c chart) {
	slices.SortFunc(failures, func(a, b deadletter.Failures) int { return a.Hour.Compare(b.Hour) })
	for _, f := range failures {
		if len(c.Bars) == 0 || !c.Bars[len(c.Bars)-1].Hour.Equal(f.Hour) {
			c.Bars = append(c.Bars, bar{Hour: f.Hour, X: 10*int64(len(c.Bars)) + 1})
		}
		last := &c.Bars[len(c.Bars)-1]
		last.Count += f.Count
		c.Total, c.Peak = c.Total+f.Count, max(c.Peak, last.Count)
	}
	for i := range c.Bars {
		b := &c.Bars[i]
		if b.Height = 2; b.Count > 0 {
			b.Height = max(6, 100*b.Count/c.Peak)
		}
		b.Y = 100 - b.Height
	}
	return c
}

func (c chart) Width() int { return 10 * len(c.Bars) }
