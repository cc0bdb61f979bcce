// Package console_test drives the operator's console in headless Chromium.
package console_test

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	cdplog "github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

var screenshots = flag.String("screenshots", "", "a directory to write the pages to, as PNG")

func TestMain(m *testing.M) { pgtest.Main(m) }

type (
	css   = chromedp.CSS
	order = lettertest.Order
)

// browser is a user in front of a console.
type browser struct {
	t    *testing.T
	ctx  context.Context
	base string
}

// open fails the test if a page logs an error, such as a breach of its content
// security policy, or asks for anything outside the console.
func open(t *testing.T, user console.User, databases ...console.Database) *browser {
	handler, err := console.New(console.Config{
		Databases: databases, Authorizer: lettertest.Authorize,
		Identify: func(*http.Request) (console.User, error) { return user, nil },
	})
	require.NoError(t, err)
	server := httptest.NewServer(http.StripPrefix("/internal/ops", handler))
	t.Cleanup(server.Close)

	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	b := &browser{t, ctx, server.URL + "/internal/ops/"}
	var mu sync.Mutex
	var complaints []string
	t.Cleanup(func() {
		cancel()
		mu.Lock()
		defer mu.Unlock()
		assert.Empty(t, complaints)
	})
	require.NoError(t, chromedp.Listen(ctx, func(event any) {
		mu.Lock()
		defer mu.Unlock()
		switch event := event.(type) {
		case *cdplog.EventEntryAdded:
			if event.Entry.Level == "error" {
				complaints = append(complaints, event.Entry.Text+" "+event.Entry.URL)
			}
		case *network.EventRequestWillBeSent:
			if url := event.Request.URL; !strings.HasPrefix(url, b.base) && !strings.HasPrefix(url, "data:") {
				complaints = append(complaints, "a request for "+url)
			}
		}
	}), "Chromium must be installed")
	b.do(chromedp.EmulateViewport(1200, 800))
	b.follow(chromedp.Navigate(b.base))
	return b
}

func database(name string, s *lettertest.Service) console.Database {
	return console.Database{Name: name, Pool: s.Pool, Schema: s.Schema}
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

// follow takes steps that lead to another page.
func (b *browser) follow(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	response, err := chromedp.RunResponse(b.ctx, steps...)
	require.NoError(b.t, err)
	require.EqualValues(b.t, http.StatusOK, response.Status, response.URL)
}

func get[T any](b *browser, action chromedp.Action[T]) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, action)
	require.NoError(b.t, err)
	return value
}

func (b *browser) text(selector css) string { return get(b, chromedp.Text(selector)) }

// tabTo presses Tab until the focus is on an element that matches selector.
func (b *browser) tabTo(selector string) {
	b.t.Helper()
	for range 60 {
		b.do(chromedp.KeyEvent(kb.Tab))
		if get(b, chromedp.Evaluate[bool](fmt.Sprintf("document.activeElement.matches(%q)", selector))) {
			assert.Equal(b.t, "solid", get(b, chromedp.Evaluate[string]("getComputedStyle(document.activeElement).outlineStyle")), "the focus must show")
			return
		}
	}
	require.FailNow(b.t, "the keyboard cannot reach "+selector)
}

func (b *browser) shoot(name string) {
	if *screenshots != "" {
		require.NoError(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), get(b, chromedp.FullScreenshot(100)), 0o600))
	}
}

func TestResponderFindsALetterAndReplaysIt(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	const markup = `<img id="injected" src="nothing.png">`
	s.Deliver(s.Event("tn-a", "ord-701", 1, order{Problem: markup}), s.Event("tn-a", "ord-701", 2, order{}))
	s.Quarantine("tn-b", "ord-901")
	s.RunConsumer()
	b := open(t, console.User{Actor: lettertest.Alice, Tenant: "tn-a"}, database("fulfillment", s))

	assert.Equal(t, "1 dead letter for tn-a", b.text("h1"))
	assert.Regexp(t, `(?s)tn-a.*PERMANENT_FAILURE.*fix its cause`, b.text("#stuck"))
	assert.NotContains(t, b.text("body"), "tn-b")
	b.follow(chromedp.Click(css("#stuck a")))
	b.follow(chromedp.Click(css(".letters a")))
	assert.Contains(t, b.text("pre.error"), markup)
	assert.Equal(t, []string{"1", "quarantined", "2", "waiting"}, strings.Fields(b.text(".stream")))

	s.Fixed.Store(true)
	b.do(chromedp.SendKeys(css("#replay input"), "depot added"))
	b.follow(chromedp.Click(css("#replay button")))
	s.AwaitCount(2, "effects")
	b.follow(chromedp.Reload())
	assert.Equal(t, []string{"ord-701.1", "ord-701.2"}, s.Effects())
	assert.Equal(t, "resolved", b.text("#state"))
	assert.Regexp(t, `(?s)alice.*replay.*depot added.*fulfillment-v1.*applied`, b.text("#trail"))
	b.shoot("replayed")
	b.follow(chromedp.Click(css(".brand")))
	assert.Equal(t, "No dead letters", b.text("h1"))
}

func TestKeyboardAlone(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	s.Quarantine("tn-a", "ord-701")
	mislabelled := s.Event("tn-a", "ord-702", 1, order{})
	mislabelled.Data, mislabelled.EventVersion = []byte("\n{\n}"), 7
	s.Deliver(mislabelled)
	s.RunConsumer()
	b := open(t, console.User{Actor: lettertest.Operator}, database("fulfillment", s))
	enter := func(selector, typed string) {
		b.tabTo(selector)
		b.follow(chromedp.KeyEvent(typed + kb.Enter))
	}

	enter(`nav a[href^="letters"]`, "")
	enter(`[name="aggregateId"]`, "ord-701")
	b.tabTo(`[type="checkbox"]`)
	b.do(chromedp.KeyEvent(" "))
	enter(`[value="waive selected"]`, "")
	assert.Equal(t, "Waive 1 letter?", b.text("h1"))
	b.shoot("confirm")
	enter(`[name="reason"]`, "a test order")
	s.AwaitCount(1, "parked WHERE state = 'waived' AND aggregate_id = 'ord-701'")

	enter(`nav a[href^="letters"]`, "")
	enter(".letters a", "")
	b.tabTo("#repair summary")
	b.do(chromedp.KeyEvent(kb.Enter))
	b.shoot("repair")
	enter(`[name="version"]`, "1")
	s.AwaitCount(1, "effects")
	assert.Equal(t, 1, s.Count("parked WHERE repaired AND repair_body IS NULL"), "the browser must not alter a payload that was not edited")
}

// badDay returns two databases with several kinds of trouble, and a letter in the second.
func badDay(t *testing.T) (databases []console.Database, letterID string) {
	orders, fulfillment := lettertest.New(t), lettertest.New(t)
	orders.Bus.SetFaults(membus.Faults{MaxMessageBytes: 2000})
	orders.RunRelay()
	fulfillment.RunRelay()
	orders.LetterID(orders.Append("tn-c", "ord-350", order{Note: strings.Repeat("x", 3000)}))

	s := fulfillment
	for _, sequence := range []int64{1, 2, 3, 4, 6} {
		data := order{Note: "leave at the side door"}
		if sequence == 3 {
			data.Problem = "no depot serves postcode 99950"
		}
		s.Deliver(s.Event("tn-a", "ord-701", sequence, data))
	}
	for i := range 23 {
		event := s.Event("tn-b", fmt.Sprint("ord-", 901+i), 1, order{})
		event.EventVersion = 2
		s.Deliver(event)
	}
	s.Deliver(s.Event("tn-a", "ord-702", 2, order{}))
	s.DeliverMessages(bus.Message{Topic: "orders", Body: []byte("\x00\xff" + strings.Repeat("junk", 100))})
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET parked_at = now() - interval '1 minute' * CASE tenant_id
		WHEN 'tn-b' THEN power(substr(aggregate_id, 6)::int, 2) / 2 WHEN 'tn-a' THEN 700 / sequence ELSE 40 END`)
	s.RunConsumer()
	return []console.Database{database("orders", orders), database("fulfillment", s)}, s.LetterID("ord-701.3")
}

// lowestContrast is the WCAG contrast ratio of the least readable text on a page.
const lowestContrast = `(() => {
	const light = color => color.match(/[\d.]+/g).slice(0, 3).map(c => c / 255)
		.map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
		.reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
	const behind = e => (color => color == "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : color)(getComputedStyle(e).backgroundColor);
	return Math.min(...[...document.body.querySelectorAll("*")]
		.filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.nodeType == Node.TEXT_NODE && n.data.trim()))
		.map(e => light(getComputedStyle(e).color) / light(behind(e))).map(ratio => Math.max(ratio, 1 / ratio)));
})()`

func TestPagesFitAndAreReadable(t *testing.T) {
	t.Parallel()
	databases, id := badDay(t)
	b := open(t, console.User{Actor: lettertest.Operator}, databases...)
	b.follow(chromedp.Navigate(b.base + "letters?database=fulfillment&cause=MALFORMED"))
	b.follow(chromedp.Click(css(".letters a")))
	b.follow(chromedp.Click(css("#replay button")))
	junk := strings.TrimPrefix(get(b, chromedp.Location()), b.base)

	backgrounds := map[string]bool{}
	for _, look := range []struct {
		scheme string
		width  int64
	}{{"light", 1200}, {"dark", 1200}, {"light", 360}, {"dark", 970}} {
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: look.scheme}},
		})
		require.NoError(t, err)
		b.do(chromedp.EmulateViewport(look.width, 700))
		for page, target := range map[string]string{
			"overview": "", "letters": "letters?state=open&limit=5", "letter": "letter?database=fulfillment&id=" + id, "junk": junk, "audit": "audit",
		} {
			name := fmt.Sprintf("%s-%s-%d", page, look.scheme, look.width)
			b.follow(chromedp.Navigate(b.base + target))
			assert.LessOrEqual(t, get(b, chromedp.Evaluate[int64]("document.documentElement.scrollWidth")), look.width, name)
			assert.GreaterOrEqual(t, get(b, chromedp.Evaluate[float64](lowestContrast)), 4.5, name)
			backgrounds[get(b, chromedp.Evaluate[string]("getComputedStyle(document.body).backgroundColor"))] = true
			b.shoot(name)
		}
	}
	assert.Len(t, backgrounds, 2, "light and dark must differ")
}
