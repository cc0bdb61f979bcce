package upgrade_test

import (
	"context"
	"crypto/rand"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

// suite is what all cases share.
type suite struct {
	released, today build
	nats            string
	createTopic     func(topic string, groups []string) error
}

// route is how events get from the producer to the consumer.
type route struct {
	name                string
	broker, oneDatabase bool
}

var (
	throughNATS   = route{name: "NATS", broker: true}
	noBroker      = route{name: "no broker", oneDatabase: true}
	noBrokerApart = route{name: "no broker and two databases"}
)

// site is the databases and roles of a service that was installed from the release.
type site struct {
	suite
	t *testing.T
	// topic is unique, and also starts the name of each role, since roles belong to the whole server.
	topic string
	// broker and flags are for the replicas that start from now on.
	broker string
	flags  []string

	isUpgraded bool

	// These connect as the superuser.
	producerDB, consumerDB string
	producer, consumer     *pgxpool.Pool
}

var roles = []string{"owner", "producer", "relay", "consumer", "outbox_operator", "inbox_operator"}

// The service's own tables take anything, any number of times, so that a second effect would show.
const businessTables = `
	CREATE TABLE effects (n int8 GENERATED ALWAYS AS IDENTITY, event_id text, aggregate text, build text, data text, note text);
	CREATE TABLE calls (event_id text, build text, key text);
	CREATE TABLE troubles (event_id text, trouble text);
	GRANT INSERT ON effects TO PUBLIC`

func (all suite) install(t *testing.T, r route) *site {
	s := &site{suite: all, t: t, topic: "test_" + strings.ToLower(rand.Text()[:12])}
	require.NoError(t, s.createTopic(s.topic, nil))
	if r.broker {
		s.broker = s.nats
	}
	server := pgtest.Pool(t)
	for _, role := range roles {
		pgtest.Exec(t, server, `CREATE ROLE `+s.role(role)+` LOGIN PASSWORD 'test'`)
		t.Cleanup(func() { pgtest.Exec(t, server, `DROP ROLE `+s.role(role)) })
	}
	s.producerDB = pgtest.Database(t)
	if s.consumerDB = s.producerDB; !r.oneDatabase {
		s.consumerDB = pgtest.Database(t)
	}
	s.producer, s.consumer = pgtest.Connect(t, s.producerDB), pgtest.Connect(t, s.consumerDB)
	for _, db := range []*pgxpool.Pool{s.producer, s.consumer} {
		pgtest.Exec(t, server, `ALTER DATABASE `+db.Config().ConnConfig.Database+` OWNER TO `+s.role("owner"))
	}
	pgtest.Exec(t, s.consumer, businessTables)
	s.migrate(s.released)
	for role, db := range s.databaseOfRoles() {
		pgtest.Exec(t, db, s.documentedGrants(s.released, role, s.role(role)))
	}
	return s
}

func (s *site) role(name string) string { return s.topic + "_" + name }

func (s *site) databaseOfRoles() map[string]*pgxpool.Pool {
	return map[string]*pgxpool.Pool{
		"producer": s.producer, "relay": s.producer, "outbox_operator": s.producer, "consumer": s.consumer, "inbox_operator": s.consumer,
	}
}

// documentedGrants returns the statements that a build's manual gives for a role, made out to grantee.
func (s *site) documentedGrants(b build, role, grantee string) string {
	s.t.Helper()
	statements := regexp.MustCompile(`(?m)^GRANT .* TO `+role+`;$`).FindAllString(b.read(s.t, "docs/database.md"), -1)
	require.NotEmpty(s.t, statements, role)
	return strings.ReplaceAll(strings.Join(statements, "\n"), " TO "+role+";", " TO "+grantee+";")
}

// as returns a database's connection string with a role's login.
func (s *site) as(role, dsn string) string {
	u, err := url.Parse(dsn)
	require.NoError(s.t, err)
	u.User = url.UserPassword(s.role(role), "test")
	return u.String()
}

// waybill runs a build's command line, and returns what it printed and its exit code.
func (s *site) waybill(b build, dsn string, args ...string) (output string, code int) {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), pgtest.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, b.commandLine(), append(args, "--database", dsn, "--actor", "olga")...)
	printed, err := cmd.CombinedOutput()
	require.NotNil(s.t, cmd.ProcessState, err)
	return string(printed), cmd.ProcessState.ExitCode()
}

// operate runs a command on the "inbox" or the "outbox" as its operator. A decision need not have been carried out yet.
func (s *site) operate(b build, side string, args ...string) string {
	s.t.Helper()
	const notYetCarriedOut = 4
	output, code := s.waybill(b, s.as(side+"_operator", map[string]string{"inbox": s.consumerDB, "outbox": s.producerDB}[side]), args...)
	require.Contains(s.t, []int{0, notYetCarriedOut}, code, "waybill %s: %s", args, output)
	return output
}

func (s *site) migrate(b build) {
	s.t.Helper()
	for _, part := range [][2]string{{"outbox", s.producerDB}, {"inbox", s.consumerDB}} {
		output, code := s.waybill(b, s.as("owner", part[1]), "migrate", part[0])
		require.Zero(s.t, code, output)
	}
	s.isUpgraded = s.isUpgraded || b == s.today
}

// What a handler can be made to do with an event, until heal.
const (
	fails    = "fails"
	isPoison = "is poison"
	hangs    = "hangs"
)

func (s *site) trouble(trouble string, ids ...string) {
	pgtest.Exec(s.t, s.consumer, `INSERT INTO troubles SELECT unnest($1::text[]), $2::text`, ids, trouble)
}

func (s *site) heal() { pgtest.Exec(s.t, s.consumer, `DELETE FROM troubles`) }

// await waits until a query on the consumer's database returns exactly these rows.
func (s *site) await(want []string, sql string, args ...any) {
	s.t.Helper()
	var got []string
	defer func() { assert.Equal(s.t, strings.Join(want, ", "), strings.Join(got, ", "), sql) }() // says what a timeout saw
	pgtest.Eventually(s.t, func() bool {
		got = pgtest.Column[string](s.t, s.consumer, sql, args...)
		return slices.Equal(got, want)
	})
}

// awaitEffects waits until exactly these events have taken effect, each once, whole, and in this order within its stream.
func (s *site) awaitEffects(ids ...string) {
	s.t.Helper()
	aggregate := func(id string) string { return strings.TrimRight(id, "0123456789") }
	ids = slices.SortedStableFunc(slices.Values(ids), func(a, b string) int { return strings.Compare(aggregate(a), aggregate(b)) })
	s.await(ids, `SELECT event_id FROM effects ORDER BY aggregate COLLATE "C", n`)
	assert.Empty(s.t, pgtest.Column[string](s.t, s.consumer, `
		SELECT concat_ws(' | ', event_id, data, note) FROM effects WHERE data <> event_id || ' é%"\' OR note <> 'ü%20' || event_id`), "altered")
	assert.Empty(s.t, pgtest.Column[string](s.t, s.consumer, `
		SELECT event_id FROM calls GROUP BY event_id HAVING count(DISTINCT key) > 1`), "an idempotency key must not depend on the build")
}

// awaitEnd is awaitEffects for a test's end, when each event has its receipt and nothing is left to do.
func (s *site) awaitEnd(ids ...string) {
	s.t.Helper()
	s.await(slices.Sorted(slices.Values(ids)), `SELECT event_id FROM waybill.receipts WHERE result = 'applied' ORDER BY event_id`)
	s.await(nil, `SELECT event_id || ' ' || cause FROM waybill.parked WHERE closed_at IS NULL`)
	if s.isUpgraded {
		s.await(nil, `SELECT event_id FROM waybill.backlog`)
	}
	s.awaitEffects(ids...)
}

// awaitCalls waits until a build's handlers have begun on these events.
func (s *site) awaitCalls(b build, ids ...string) {
	s.t.Helper()
	s.await(slices.Sorted(slices.Values(ids)), `
		SELECT DISTINCT event_id COLLATE "C" FROM calls WHERE build = $1 AND event_id = ANY ($2) ORDER BY 1`, b.name, ids)
}

// awaitPublished waits until the relay has dealt with every event.
func (s *site) awaitPublished() {
	s.t.Helper()
	pgtest.Eventually(s.t, func() bool {
		return pgtest.Value[bool](s.t, s.producer, `
			SELECT NOT EXISTS (SELECT FROM waybill.events, waybill.checkpoint WHERE pending @> position)`)
	}, "events are still pending")
}

// outliveTheDead moves the clock past what killed replicas held, so that no test waits for it.
func (s *site) outliveTheDead() {
	pgtest.Exec(s.t, s.consumer, `
		UPDATE waybill.replicas SET seen_at = seen_at - interval '1 hour';
		UPDATE waybill.parked SET due_at = now() WHERE cause = 'RUNNING' AND closed_at IS NULL`)
	if s.isUpgraded {
		pgtest.Exec(s.t, s.consumer, `UPDATE waybill.runs SET expires_at = now(); UPDATE waybill.leases SET expires_at = now()`)
	}
	pgtest.Exec(s.t, s.producer, `UPDATE waybill.lease SET expires_at = '-infinity'`)
}
