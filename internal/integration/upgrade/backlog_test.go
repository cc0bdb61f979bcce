package upgrade_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

// The release knows nothing of the events that today's build has set aside or is running.

// awaitSetAside waits until these events are in the backlog, and their sender has been told so.
func (s *site) awaitSetAside(by *replica, ids ...string) {
	s.t.Helper()
	s.await(nil, `SELECT unnest($1::text[]) EXCEPT SELECT event_id FROM waybill.backlog`, ids)
	s.awaitPublished()
	if s.broker != "" {
		by.do("leave")
	}
}

const heldOff = "a newer version of Waybill has work in hand for this stream"

// awaitHeldOff waits until a replica of the release has been refused an event.
func (r *replica) awaitHeldOff() {
	r.t.Helper()
	pgtest.Eventually(r.t, func() bool { return strings.Contains(r.logged(), heldOff) }, "the release was not held off")
}

// passesNothingSetAside takes a setting under which a later event would make the earlier ones be dropped.
func passesNothingSetAside(kind, flag string) func(*testing.T, *site) {
	return func(t *testing.T, s *site) {
		ids := []string{kind + "-a1", kind + "-a2", kind + "-a3"}
		s.flags = []string{flag}
		s.migrate(s.today)
		s.trouble(hangs, ids[0])
		next := s.start(s.today, "relay", "consume", "append "+ids[0])
		s.awaitCalls(s.today, ids[0])
		next.do("append " + ids[1])
		s.awaitSetAside(next, ids[1])
		next.kill()
		s.outliveTheDead()
		s.heal()

		old := s.start(s.released, "relay", "consume", "append "+ids[2])
		old.awaitHeldOff()
		s.await(nil, `SELECT event_id FROM calls WHERE build = 'released'`)
		s.start(s.today, "consume")
		s.awaitEnd(ids...)
	}
}

func repeatsNoRunningCall(t *testing.T, s *site) {
	s.migrate(s.today)
	s.trouble(hangs, "mail-a1")
	next := s.start(s.today, "relay", "consume", "append mail-a1")
	s.awaitCalls(s.today, "mail-a1")
	s.awaitPublished()
	next.do("stop-relay")

	s.flags = []string{"-own-group"}
	old := s.start(s.released, "relay", "consume", "append mail-a2")
	s.operate(s.released, "outbox", "republish", "--topic", s.topic, "--yes", "--wait", "50s")
	old.awaitHeldOff()
	s.heal()
	s.awaitEnd("mail-a1", "mail-a2")
	s.await([]string{"today"}, `SELECT build FROM calls WHERE event_id = 'mail-a1'`)
}

// rollsBack takes the way in which today's replica ends.
func rollsBack(end func(*replica)) func(*testing.T, *site) {
	return func(t *testing.T, s *site) {
		s.migrate(s.today)
		s.trouble(fails, ofBothKinds("retrying1")...)
		s.trouble(isPoison, ofBothKinds("poison1")...)
		s.trouble(hangs, append(ofBothKinds("hanging1"), "book-erased1", "mail-loose1")...)
		next := s.start(s.today, "relay", "consume")
		next.append("applied1", "retrying1", "retrying2", "poison1", "poison2")
		s.await([]string{"8"}, `SELECT count(*)::text FROM waybill.parked WHERE cause IN ('HANDLER_FAILED', 'PERMANENT_FAILURE', 'BEHIND')`)
		s.awaitEffects(ofBothKinds("applied1")...)
		next.append("hanging1", "hanging2", "hanging3")
		next.do("append book-erased1 book-erased2 mail-loose1")
		s.awaitCalls(s.today, ofBothKinds("hanging1")...)
		s.awaitSetAside(next, append(ofBothKinds("hanging2", "hanging3"), "book-erased1", "book-erased2", "mail-loose1")...)
		next.do("stop-relay")
		next.append("applied2", "hanging4")
		end(next)
		s.outliveTheDead()
		output, code := s.waybill(s.today, s.as("owner", s.consumerDB),
			"erase", "--tenant", "tn-a", "--aggregate", "book-erased", "--drop-unapplied", "--reason", "a test", "--yes")
		require.Zero(t, code, output)

		// The release is back before the operator acts, and one of its streams is held off until then.
		s.heal()
		old := s.start(s.released, "relay", "consume")
		old.append("hanging5")
		old.do("append book-erased3")
		old.awaitHeldOff()
		asConsumer := pgtest.Connect(t, s.as("consumer", s.consumerDB))
		for range 2 {
			pgtest.Exec(t, asConsumer, s.rollbackSQL())
		}
		for _, aggregate := range ofBothKinds("poison") {
			s.operate(s.released, "inbox", "dead-letters", "replay", "--all", "--aggregate", aggregate, "--yes", "--wait", "0s")
		}
		want := ofBothKinds("applied1", "applied2", "retrying1", "retrying2", "poison1", "poison2",
			"hanging1", "hanging2", "hanging3", "hanging4", "hanging5")
		want = append(want, "book-erased3", "mail-loose1")
		s.awaitEnd(want...)
		s.operate(s.released, "outbox", "republish", "--topic", s.topic, "--yes", "--wait", "50s")
		old.stop()

		// The next try at the upgrade goes on from there.
		s.migrate(s.today)
		s.start(s.today, "relay", "consume").append("applied3", "hanging6")
		s.awaitEnd(append(want, ofBothKinds("applied3", "hanging6")...)...)
	}
}

// rollbackSQL returns the statements that the changelog gives an operator.
func (s *site) rollbackSQL() string {
	s.t.Helper()
	block := regexp.MustCompile("(?s)#### Rolling consumers back\n.*?```sql\n([^`]*waybill\\.backlog[^`]*)```").FindStringSubmatch(s.today.read(s.t, "CHANGELOG.md"))
	require.NotNil(s.t, block, "the changelog must say how to roll back")
	return block[1]
}
