package app

import (
	"context"
	"errors"
	"fmt"
)

// Progress is what the three databases hold about one order.
type Progress struct {
	Order         string `json:"order"`
	Jobs          int    `json:"jobs"`
	Job           string `json:"job"`
	Confirmations int    `json:"confirmations"`
	Sent          int    `json:"sent"`
}

// Fulfilled is the progress of an order that has been through every service once.
var Fulfilled = Progress{Order: "fulfillment_started", Jobs: 1, Job: "started", Confirmations: 1, Sent: 1}

func (p Progress) String() string {
	jobs := fmt.Sprint("jobs ", p.Jobs)
	if p.Job != "" {
		jobs += " (" + p.Job + ")"
	}
	return fmt.Sprintf("%s, %s, confirmations %d, sent %d", p.Order, jobs, p.Confirmations, p.Sent)
}

// Progress looks into all three databases, as no service may. It is zero for an order that the tenant does not have.
func (a *App) Progress(ctx context.Context, tenant, id string) (Progress, error) {
	var p Progress
	err := errors.Join(
		a.DB.Order.QueryRow(ctx, `SELECT coalesce(min(state), '') FROM orders WHERE tenant = $1 AND id = $2`, tenant, id).Scan(&p.Order),
		a.DB.Fulfillment.QueryRow(ctx, `SELECT count(*), coalesce(min(state), '') FROM jobs WHERE tenant = $1 AND order_id = $2`, tenant, id).Scan(&p.Jobs, &p.Job),
		a.DB.Notification.QueryRow(ctx, `SELECT count(*), count(provider_message_id) FROM notifications WHERE tenant = $1 AND order_id = $2`, tenant, id).Scan(&p.Confirmations, &p.Sent))
	return p, err
}
