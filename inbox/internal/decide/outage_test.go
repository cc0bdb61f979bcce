package decide

import (
	"errors"
	"testing"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/parked"
)

const threshold = 10

var (
	errDown = errors.New("connection refused")
	noon    = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)
)

// service is one handler of a consumer.
type service struct {
	*Rules
	route *work.Route
}

func newService() service {
	return service{Rules: &Rules{Outages: &Outages{Threshold: threshold}}}.withNewHandler()
}

func (s service) withNewHandler() service {
	s.route = &work.Route{Handler: &work.Handler{Retry: work.RetryPolicy{MaxAttempts: 1, FirstDelay: time.Millisecond, MaxDelay: time.Second}}}
	return s
}

func (s service) ran(tenant string, err error, row *parked.Row) *work.Event {
	e := &work.Event{Route: s.route, Run: &work.Run{Err: err}, Row: row}
	e.TenantID = tenant
	return e
}

// fail returns how many outages began.
func (s service) fail(times int, e *work.Event) (began int) {
	for range times {
		if s.Outages.Failed(e, noon) {
			began++
		}
	}
	return began
}

// spares reports whether a failure of the tenant's would keep its only attempt.
func (s service) spares(tenant string) bool {
	return s.afterFailure(s.ran(tenant, errDown, nil), noon).Cause == deadletter.Outage
}

func TestAnOutageBeginsOnceAtTheThresholdForOneTenantAndHandler(t *testing.T) {
	s := newService()
	e := s.ran("a", errDown, nil)
	if s.fail(threshold-1, e) != 0 || s.spares("a") {
		t.Fatal("an outage began below the threshold")
	}
	if s.fail(1, e) != 1 || s.fail(3*threshold, e) != 0 || !s.spares("a") {
		t.Fatal("want one outage, from the threshold on")
	}
	if s.spares("b") || s.withNewHandler().spares("a") {
		t.Error("the outage reached another tenant, or another handler")
	}
}

func TestOnlyItsOwnSuccessEndsATenantsOutage(t *testing.T) {
	s := newService()
	s.fail(threshold, s.ran("a", errDown, nil))
	if s.Outages.Succeeded(s.ran("b", nil, nil), noon); !s.spares("a") {
		t.Error("another tenant's success ended the outage")
	}
	if s.Outages.Succeeded(s.ran("a", nil, nil), noon); s.spares("a") {
		t.Error("the outage outlasted a success")
	}
}

func TestAHandlerThatFailsForEveryTenantIsOutUntilAnySuccess(t *testing.T) {
	s := newService()
	for i := range threshold {
		s.fail(1, s.ran(string(rune('a'+i)), errDown, nil))
	}
	if !s.spares("new") {
		t.Fatal("no outage of the whole handler")
	}
	if s.Outages.Succeeded(s.ran("z", nil, nil), noon); s.spares("new") || s.spares("a") {
		t.Error("the outage outlasted a success")
	}
}

func TestWhichFailuresAreSignsOfAnOutage(t *testing.T) {
	for name, c := range map[string]struct {
		err  error
		row  *parked.Row
		want bool
	}{
		"a plain error":                      {errDown, nil, true},
		"a transient one":                    {work.Mark(errDown, work.Transient, 0), nil, true},
		"RetryAfter":                         {work.Mark(errDown, work.Unknown, time.Minute), nil, false},
		"a permanent one":                    {work.Mark(errDown, work.Permanent, 0), nil, false},
		"a rejection":                        {work.Mark(errDown, work.Rejection, 0), nil, false},
		"undecodable data":                   {work.Mark(errDown, work.Undecodable, 0), nil, false},
		"a first try after waiting":          {errDown, &parked.Row{}, true},
		"a retry":                            {errDown, &parked.Row{Attempts: 1, Cause: deadletter.HandlerFailed}, false},
		"an outage's retry, after a restart": {errDown, &parked.Row{Deferrals: 1, Cause: deadletter.Outage, ParkedAt: noon.Add(-time.Hour)}, true},
	} {
		s := newService()
		if s.fail(threshold, s.ran("a", c.err, c.row)); s.spares("a") != c.want {
			t.Errorf("%s: outage = %v", name, !c.want)
		}
	}
}

func TestBadEventsCannotReviveAnOutageAfterASuccess(t *testing.T) {
	s := newService()
	s.Outages.Succeeded(s.ran("a", nil, nil), noon)
	if s.fail(threshold, s.ran("a", errDown, &parked.Row{Deferrals: 1, Cause: deadletter.Outage, ParkedAt: noon.Add(-time.Hour)})); s.spares("a") {
		t.Error("retries made an outage")
	}
}

func TestANegativeThresholdTurnsOutagesOff(t *testing.T) {
	s := newService()
	if s.Outages.Threshold = -1; s.fail(100, s.ran("a", errDown, nil)) != 0 || s.spares("a") {
		t.Error("an outage began")
	}
}

func TestAnOutageSlowsRetriesAndSparesAttemptsForADay(t *testing.T) {
	s := newService()
	e := s.ran("a", errDown, nil)
	s.fail(threshold, e)
	if early, late := s.afterFailure(e, noon).DueIn, s.afterFailure(e, noon.Add(time.Hour)).DueIn; early > time.Second || late < time.Minute || late > 10*time.Minute {
		t.Errorf("a retry waits %v at first, and %v after an hour", early, late)
	}
	for name, c := range map[string]struct {
		event *work.Event
		after time.Duration
		want  deadletter.Cause
	}{
		"within the day":    {e, 23 * time.Hour, deadletter.Outage},
		"after it":          {e, 24 * time.Hour, deadletter.AttemptsExhausted},
		"a day-old letter":  {s.ran("a", errDown, &parked.Row{ParkedAt: noon.Add(-24 * time.Hour)}), 0, deadletter.AttemptsExhausted},
		"RetryAfter":        {s.ran("a", work.Mark(errDown, work.Unknown, time.Minute), nil), 0, deadletter.AttemptsExhausted},
		"a permanent error": {s.ran("a", work.Mark(errDown, work.Permanent, 0), nil), 0, deadletter.PermanentFailure},
	} {
		if got := s.afterFailure(c.event, noon.Add(c.after)).Cause; got != c.want {
			t.Errorf("%s: cause %s, want %s", name, got, c.want)
		}
	}
}

func TestCareGrowsWithTheDeathsThatAnEventWasPresentAt(t *testing.T) {
	for deaths, want := range []Care{Ordinary, Ordinary, Suspect, Suspect, LastChance, LastChance} {
		if got := CareFor(deaths); got != want {
			t.Errorf("CareFor(%d) = %d, want %d", deaths, got, want)
		}
	}
	if CareFor(deathsToQuarantine-1) != LastChance {
		t.Error("an event could be quarantined for a death that another handler explains")
	}
}
