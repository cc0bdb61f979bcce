package upgrade_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/integration/wiring"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestUpgrade(t *testing.T) {
	all := suite{nats: servers.NATS(t)}
	all.released, all.today = compile(t)
	all.createTopic = wiring.NATS(t, all.nats).CreateTopic
	cases := together{slots: make(chan struct{}, 6)}
	defer cases.Wait()
	add := func(name string, test func(*testing.T, *site), routes ...route) {
		for _, r := range routes {
			cases.run(t, name+"/"+r.name, func(t *testing.T) { test(t, all.install(t, r)) })
		}
	}
	add("today's build finishes what the release stored", finishesWhatTheReleaseStored, throughNATS, noBroker)
	add("the builds work side by side", workSideBySide, throughNATS, noBroker, noBrokerApart)
	add("today's build waits for the release's outside call", waitsForTheReleasesOutsideCall, throughNATS, noBroker)
	add("the release repeats no outside call that is running", repeatsNoRunningCall, throughNATS, noBroker)
	for _, kind := range []string{"book", "mail"} {
		add("the release passes nothing set aside/StartAtFirstSeen/"+kind, passesNothingSetAside(kind, "-first-seen"), throughNATS, noBroker)
		add("the release passes nothing set aside/NewestWins/"+kind, passesNothingSetAside(kind, "-newest-wins"), throughNATS)
	}
	add("a rollback after a stop loses nothing", rollsBack((*replica).stop), throughNATS, noBroker)
	add("a rollback after a kill loses nothing", rollsBack((*replica).kill), throughNATS, noBrokerApart)
	add("a deploy moves to a broker", movesToABroker, noBroker, noBrokerApart)
	add("the release prunes nothing that a consumer lacks", prunesNothingThatAConsumerLacks, noBrokerApart)
	add("a new consumer gets everything while the release relays", feedsANewConsumerBesideTheRelease, noBroker, noBrokerApart)
	add("retention goes on after a rollback for good", rollsBackForGood, noBrokerApart)
	add("the release honours today's erasure", honoursTodaysErasure, throughNATS)
	add("roles get the new grants and no others", rolesGetTheNewGrants, noBroker, noBrokerApart)
}

func finishesWhatTheReleaseStored(t *testing.T, s *site) {
	s.trouble(fails, ofBothKinds("retrying1")...)
	s.trouble(isPoison, ofBothKinds("poison1", "replayed1", "waived1")...)
	s.trouble(hangs, "mail-running1")
	old := s.start(s.released, "relay", "consume")
	old.append("applied1", "retrying1", "retrying2", "poison1", "poison2", "replayed1", "waived1", "waived2")
	s.await([]string{"14"}, `SELECT count(*)::text FROM waybill.parked WHERE cause IN ('HANDLER_FAILED', 'PERMANENT_FAILURE', 'BEHIND')`)
	s.awaitEffects(ofBothKinds("applied1")...)
	old.do("append mail-running1 mail-running2")
	s.awaitCalls(s.released, "mail-running1")
	old.kill()
	s.outliveTheDead()

	// With no consumer running, these stay in the broker or are queued. With no relay either, those stay pending.
	old = s.start(s.released, "relay")
	old.append("applied2", "queued1", "queued2", "retrying3")
	s.awaitPublished()
	old.do("stop-relay")
	old.append("applied3", "pending1", "poison3")
	old.stop()
	for _, aggregate := range ofBothKinds("replayed") {
		s.operate(s.released, "inbox", "dead-letters", "replay", "--all", "--aggregate", aggregate, "--yes", "--wait", "0s")
	}
	before := s.deadLetters(s.released)
	require.Len(t, before, 6)

	s.migrate(s.today)
	for i, after := range s.deadLetters(s.today) {
		assert.Subset(t, after, before[i], "a letter opens as it did")
	}
	s.heal()
	next := s.start(s.today, "relay", "consume")
	assert.Equal(t, "duplicate", next.ask("append book-applied1"))
	next.append("applied4", "poison4")
	want := append(ofBothKinds("applied1", "applied2", "applied3", "applied4", "pending1", "queued1", "queued2",
		"replayed1", "retrying1", "retrying2", "retrying3"), "mail-running1", "mail-running2")
	s.awaitEffects(want...)

	for _, aggregate := range ofBothKinds("waived") {
		s.operate(s.today, "inbox", "dead-letters", "waive", "--all", "--aggregate", aggregate, "--reason", "a test", "--yes", "--wait", "0s")
	}
	for _, aggregate := range ofBothKinds("poison") {
		s.operate(s.today, "inbox", "dead-letters", "replay", "--all", "--aggregate", aggregate, "--yes", "--wait", "0s")
	}
	want = append(want, ofBothKinds("poison1", "poison2", "poison3", "poison4", "waived2")...)
	s.awaitEnd(want...)

	// Today's build must know the release's receipts.
	s.operate(s.today, "outbox", "republish", "--topic", s.topic, "--yes", "--wait", "50s")
	next.append("applied5")
	s.awaitEnd(append(want, ofBothKinds("applied5")...)...)
}

// deadLetters returns all that a build's command line shows of each quarantined letter.
func (s *site) deadLetters(b build) (letters []map[string]any) {
	s.t.Helper()
	for _, id := range pgtest.Column[string](s.t, s.consumer, `SELECT id::text FROM waybill.parked WHERE state = 'quarantined' ORDER BY id`) {
		var letter map[string]any
		require.NoError(s.t, json.Unmarshal([]byte(s.operate(b, "inbox", "dead-letters", "show", id, "--json")), &letter))
		require.Contains(s.t, letter, "message")
		letters = append(letters, letter)
	}
	return letters
}

// traffic appends to the same few streams, whichever replica it is given.
type traffic struct {
	rounds int
	ids    []string
}

func (tr *traffic) through(replicas ...*replica) {
	for range 5 {
		for _, r := range replicas {
			tr.rounds++
			names := []string{fmt.Sprint("a", tr.rounds), fmt.Sprint("b", tr.rounds), fmt.Sprint("c", tr.rounds)}
			r.append(names...)
			tr.ids = append(tr.ids, ofBothKinds(names...)...)
		}
	}
}

func workSideBySide(t *testing.T, s *site) {
	var load traffic
	old := s.start(s.released, "relay", "consume")
	load.through(old)
	s.awaitCalls(s.released, ofBothKinds("a1")...)

	// It has prepared its statements, and has work in hand.
	load.through(old)
	s.migrate(s.today)
	load.through(old)
	assert.Equal(t, "duplicate", old.ask("append book-a1"))
	s.awaitEffects(load.ids...)

	next := s.start(s.today, "relay", "consume")
	load.through(old, next)
	s.awaitEffects(load.ids...)
	old.do("stop-relay")
	load.through(old, next)
	s.awaitEffects(load.ids...)

	// A replica of the release that restarts in mid-deploy migrates, as every replica may, and gets the relay's lease.
	load.through(old, next)
	old.stop()
	s.migrate(s.released)
	old = s.start(s.released, "relay", "consume")
	load.through(old, next)
	next.do("stop-relay")
	load.through(old, next)
	s.awaitEffects(load.ids...)

	next.do("relay")
	load.through(old, next)
	old.stop()
	load.through(next)
	s.awaitEnd(load.ids...)
}

func waitsForTheReleasesOutsideCall(t *testing.T, s *site) {
	s.trouble(hangs, "mail-a1")
	old := s.start(s.released, "relay", "consume")
	old.do("append mail-a1 mail-a2")
	s.awaitCalls(s.released, "mail-a1")
	s.migrate(s.today)
	old.do("stop-relay")
	s.flags = []string{"-own-group"}
	next := s.start(s.today, "relay", "consume")

	// Today's build is given the event that is running, and then another stream's.
	s.operate(s.today, "outbox", "republish", "--topic", s.topic, "--yes", "--wait", "50s")
	next.do("append mail-a3 mail-b1")
	s.awaitEffects("mail-b1")
	s.heal()
	s.awaitEnd("mail-a1", "mail-a2", "mail-a3", "mail-b1")
	s.await([]string{"released"}, `SELECT build FROM calls WHERE event_id = 'mail-a1'`)
}

func movesToABroker(t *testing.T, s *site) {
	var load traffic
	old := s.start(s.released, "relay", "consume")
	s.trouble(fails, ofBothKinds("a2")...)
	load.through(old)
	s.migrate(s.today)
	s.broker = s.nats
	next := s.start(s.today, "relay", "consume")

	// A stream's events go now one way and now the other, as the lease passes between the builds.
	for range 2 {
		for _, holder := range []*replica{old, next} {
			load.through(old, next)
			s.awaitPublished()
			holder.do("stop-relay")
			load.through(old, next)
			s.awaitPublished()
			holder.do("relay")
		}
		s.heal()
	}
	load.through(old, next)
	old.stop()
	load.through(next)
	s.awaitEnd(load.ids...)
}

func prunesNothingThatAConsumerLacks(t *testing.T, s *site) {
	s.migrate(s.today)
	next := s.start(s.today, "relay", "consume")
	next.append("a1")
	s.awaitEnd(ofBothKinds("a1")...)
	s.awaitPublished()
	next.stop()

	// The consumer is down while a relay of each build runs, and the release's retention takes all that it may.
	for i, b := range []build{s.today, s.released} {
		r := s.start(b, "relay")
		r.append(fmt.Sprint("a", 2+i))
		pgtest.Eventually(t, func() bool { return pgtest.Value[bool](t, s.producer, `SELECT expires_at > now() FROM waybill.lease`) })
		if b == s.released {
			s.awaitPublished()
		}
		r.stop()
		output, _ := s.waybill(s.released, s.as("outbox_operator", s.producerDB), "prune", "--older-than", "1ms", "--reason", "a test", "--yes")
		if b == s.released {
			assert.Contains(t, output, "consumer ledger has yet to get these events")
		}
	}
	assert.Empty(t, pgtest.Column[string](t, s.producer, `SELECT event_id FROM waybill.events WHERE sequence = 1`), "retention ran")
	s.start(s.today, "relay", "consume")
	s.awaitEnd(ofBothKinds("a1", "a2", "a3")...)
}

func feedsANewConsumerBesideTheRelease(t *testing.T, s *site) {
	// The release's consumer has another name, and leaves no effects.
	var load traffic
	s.flags = []string{"-name", "older", "-no-effects"}
	old := s.start(s.released, "relay", "consume")
	load.through(old)
	s.awaitPublished()
	s.migrate(s.today)
	s.flags = nil
	next := s.start(s.today, "relay", "consume")
	load.through(old, next)
	s.awaitEffects(load.ids...)

	// It is rolled back, and deployed again.
	next.stop()
	load.through(old)
	s.awaitPublished()
	s.start(s.today, "relay", "consume")
	s.awaitEffects(load.ids...)
}

func rollsBackForGood(t *testing.T, s *site) {
	s.migrate(s.today)
	next := s.start(s.today, "relay", "consume")
	next.append("a1")
	s.awaitEnd(ofBothKinds("a1")...)
	next.stop()
	s.start(s.released, "relay", "consume").append("a2")
	s.awaitEnd(ofBothKinds("a1", "a2")...)
	s.awaitPublished()

	s.operate(s.today, "outbox", "drop", "ledger", "--outbox-only", "--reason", "a test", "--yes")
	s.operate(s.released, "outbox", "prune", "--older-than", "1ms", "--reason", "a test", "--yes")
	assert.Empty(t, pgtest.Column[string](t, s.producer, `SELECT event_id FROM waybill.events`))
	s.awaitEnd(ofBothKinds("a1", "a2")...)
}

func honoursTodaysErasure(t *testing.T, s *site) {
	// From 128 bytes on, a name's length is spelled differently in a stream's hash.
	long := strings.Repeat("ü", 70)
	old := s.start(s.released, "relay", "consume")
	old.do("append book-a1 book-b1 book-" + long + "1")
	s.awaitEnd("book-a1", "book-b1", "book-"+long+"1")
	old.stop()
	s.migrate(s.today)

	old = s.start(s.released, "relay")
	old.do("append book-a2 book-b2 book-" + long + "2")
	s.awaitPublished()
	for _, aggregate := range []string{"book-a", "book-" + long} {
		s.operate(s.today, "inbox", "erase", "--tenant", "tn-a", "--aggregate", aggregate, "--drop-unapplied", "--reason", "a test", "--yes")
	}
	old.do("append book-a3 book-"+long+"3", "consume")
	s.awaitEnd("book-a1", "book-a3", "book-b1", "book-b2", "book-"+long+"1", "book-"+long+"3")
}

func rolesGetTheNewGrants(t *testing.T, s *site) {
	s.migrate(s.today)
	for role, db := range s.databaseOfRoles() {
		privileges := func(grantee string) []string {
			return pgtest.Column[string](t, db, `
				SELECT privilege || ' ON ' || relname
				FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) AS privilege
				WHERE relnamespace = 'waybill'::regnamespace AND relkind IN ('r', 'v') AND has_table_privilege($1, oid, privilege)
				ORDER BY relname, privilege`, grantee)
		}
		// A role that is set up by today's manual is the measure. What the release gave, a role may keep.
		fresh := s.role("fresh_" + role)
		pgtest.Exec(t, db, `CREATE ROLE `+fresh)
		t.Cleanup(func() { pgtest.Exec(t, db, `DROP OWNED BY `+fresh+`; DROP ROLE `+fresh) })
		pgtest.Exec(t, db, s.documentedGrants(s.today, role, fresh)+s.documentedGrants(s.released, role, fresh))
		assert.Equal(t, privileges(fresh), privileges(s.role(role)), role)
	}
}
