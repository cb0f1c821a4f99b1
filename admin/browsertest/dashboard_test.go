// Package browsertest drives the dashboard in headless Chromium. It is a module
// of its own to keep the browser driver out of dueq's dependencies.
package browsertest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/admin"
)

var screenshots = flag.String("screenshots", "", "a directory to save pictures of the pages in")

// A tab is a browser on a dashboard.
type tab struct {
	t     *testing.T
	ctx   context.Context
	store *dueq.Store
	url   string
}

func openTab(t *testing.T, act func(*http.Request) bool) *tab {
	path, err := exec.LookPath("chromium")
	if err != nil && os.Getenv("DUEQ_NO_SKIP") == "" {
		t.Skip("this test needs chromium on PATH")
	}
	require.NoError(t, err)
	store, err := dueq.Open(t.TempDir(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	h, err := admin.New(store, admin.Access{Read: admin.Anyone, Act: act})
	require.NoError(t, err)
	mux := http.NewServeMux()
	mux.Handle("/ops/queues/", admin.RequireToken("secret", h))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)

	opts := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.DisableGPU,
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true))
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, opts...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	console := chromedp.Console(ctx)
	go func() {
		for m, err := range console {
			if err == nil && (m.Type == chromedp.ConsoleException || strings.Contains(m.Text, "Content Security Policy")) {
				t.Error("in the page:", m.Text)
			}
		}
	}()
	return &tab{t, ctx, store, server.URL + "/ops/queues/?token=secret"}
}

func run[T any](b *tab, action chromedp.Action[T]) T {
	b.t.Helper()
	result, err := chromedp.Run(b.ctx, action)
	require.NoError(b.t, err)
	return result
}

func evaluate[T any](b *tab, script string) T {
	b.t.Helper()
	return run(b, chromedp.Evaluate[T](script))
}

// sees waits until the page shows the text.
func (b *tab) sees(text string) {
	b.t.Helper()
	require.EventuallyWithT(b.t, func(t *assert.CollectT) {
		assert.Contains(t, evaluate[string](b, "document.body.innerText"), text)
	}, 30*time.Second, 20*time.Millisecond)
}

// click presses the first link or button, within a tag, that has this label.
func (b *tab) click(within, label string) {
	b.t.Helper()
	script := fmt.Sprintf(`[...document.querySelectorAll("%[1]s a, %[1]s button:enabled")].filter((e) => e.textContent === %[2]q).slice(0, 1).map((e) => e.click()).length`, within, label)
	require.Eventually(b.t, func() bool { return evaluate[int](b, script) == 1 }, 30*time.Second, 20*time.Millisecond, "nothing says %q", label)
}

func (b *tab) queue(name string, cfg *dueq.QueueConfig, ms ...dueq.Message) *dueq.Queue {
	q, err := b.store.Queue(name, cfg)
	require.NoError(b.t, err)
	_, err = q.EnqueueBatch(b.ctx, ms)
	require.NoError(b.t, err)
	return q
}

func (b *tab) reject(q *dueq.Queue, causes ...string) {
	for _, cause := range causes {
		d, err := q.TryReceive(b.ctx)
		require.NoError(b.t, err)
		require.NoError(b.t, d.Reject(b.ctx, errors.New(cause)))
	}
}

func TestFindACauseAndRedrive(t *testing.T) {
	b := openTab(t, admin.Anyone)
	q := b.queue("mail", nil, dueq.Message{Body: []byte(`{"id":12345678901234567890,"tags":[]}`)}, dueq.Message{}, dueq.Message{}, dueq.Message{})
	b.reject(q, "550 no such mailbox", "421 try later", "421 try later", "554 spam")
	run(b, chromedp.Navigate(b.url))
	b.click("main", "4")
	assert.NotContains(t, evaluate[string](b, "location.href"), "secret")
	b.click("main", "550 no such mailbox")
	b.sees("cause: 550")
	b.click("main", "1")
	b.sees("{\n  \"id\": 12345678901234567890,\n  \"tags\": []\n}")
	b.click("main", "Redrive")
	b.sees("Message 1 is back in mail.")
	b.click("main", "421 try later")
	b.click("main", "Redrive matching")
	b.click("dialog", "Redrive matching")
	b.sees("Sent back 2.")
	assert.Equal(t, []int{3, 1}, []int{q.Stats().Ready, q.Dead().Stats().Ready})
}

func TestQueueActions(t *testing.T) {
	b := openTab(t, admin.Anyone)
	ms := make([]dueq.Message, 60)
	for i := range ms {
		ms[i] = dueq.Message{Key: fmt.Sprint("order-", i+1), Delay: time.Hour}
	}
	q := b.queue("orders", nil, ms...)
	run(b, chromedp.Navigate(b.url))
	b.click("main", "orders")
	b.click("main", "Next page")
	b.sees("order-50")
	b.click("main", "Deliver now")
	b.sees("Message 26 is due now.")
	b.click("main", "Pause")
	b.sees("Resume")

	run(b, chromedp.SendKeys(chromedp.CSS("main input"), "order-7\n"))
	b.sees("Message 7")
	b.click("main", "Cancel")
	b.click("dialog", "Cancel")
	b.sees("Message 7 is gone.")
	stats := q.Stats()
	assert.Equal(t, []any{58, 1, true}, []any{stats.Delayed, stats.Ready, stats.Paused})

	b.click("main", "Purge")
	assert.True(t, evaluate[bool](b, `document.querySelector("dialog button.red").disabled`))
	run(b, chromedp.SendKeys(chromedp.CSS("dialog input"), "purge"))
	b.click("dialog", "Purge")
	b.sees("Removed 59 from orders.")
}

func TestUsersTextStaysTextAndALookerGetsNoActions(t *testing.T) {
	const markup = `<img src=x onerror="document.title='owned'">&#"`
	b := openTab(t, admin.Nobody)
	q := b.queue(markup, nil, dueq.Message{Body: []byte(markup), Key: markup, Headers: map[string]string{markup: markup + "\u202e"}},
		dueq.Message{Body: append([]byte("\xff\x00AB"), make([]byte, 1<<20)...)})
	b.reject(q, markup, "binary")
	run(b, chromedp.Navigate(b.url))
	for _, step := range [][2]string{{markup, "Falls due within"}, {"Dead letters", "Why they died"}, {"1", markup + `\u202e`}} {
		b.click("main", step[0])
		b.sees(step[1])
		b.sees(markup)
		assert.Zero(t, evaluate[int](b, `document.querySelectorAll("main img, main button").length`))
	}
	b.click("nav", "dead letters")
	b.click("main", "2")
	b.sees("ff 00 41 42")
	b.sees("the first 65.5 kB of 1 MB")
}

func TestPagesFitAPhoneInLightAndDark(t *testing.T) {
	b := openTab(t, admin.Anyone)
	b.trade()
	pages := map[string]string{"overview": "Queues", "queue=payment-timeouts": "Config", "queue=webhooks.dead": "Why they died", "queue=webhooks.dead&id=1": "Headers"}
	run(b, chromedp.Navigate(b.url))
	if *screenshots != "" {
		<-time.After(time.Minute) // for the rate charts to fill
	}
	for _, look := range []struct {
		scheme string
		width  int64
	}{{"light", 1200}, {"dark", 375}} {
		run(b, chromedp.EmulateViewport(look.width, 700))
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: look.scheme}},
		})
		require.NoError(t, err)
		for page, text := range pages {
			evaluate[string](b, fmt.Sprintf("location.hash = %q", page))
			b.sees(text)
			assert.True(t, evaluate[bool](b, "document.documentElement.scrollWidth <= innerWidth"), page)
			assert.Equal(t, look.scheme == "dark", evaluate[string](b, "getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 27)")
			if *screenshots != "" {
				picture := run(b, chromedp.FullScreenshot(100))
				name := strings.NewReplacer("queue=", "", "&id=", "-").Replace(page) + "-" + look.scheme + ".png"
				require.NoError(t, os.WriteFile(filepath.Join(*screenshots, name), picture, 0o600))
			}
		}
	}
}

// trade fills the store like a shop's, and keeps it busy.
func (b *tab) trade() {
	event := dueq.Message{Body: []byte(`{"event":"order.paid","order":4711}`), Headers: map[string]string{"content-type": "application/json"}}
	webhooks := b.queue("webhooks", &dueq.QueueConfig{MaxAttempts: 3, Backoff: dueq.Steps(time.Second)}, event, event, event, event)
	b.reject(webhooks, "410 Gone", "410 Gone", "401 Unauthorized", "decoding the body: unexpected end of JSON input")
	orders := make([]dueq.Message, 5000)
	for i := range orders {
		orders[i] = dueq.Message{Body: fmt.Appendf(nil, `{"order":%d}`, i), Key: fmt.Sprint("order-", i), Delay: time.Duration(i*i) * 4 * time.Millisecond}
	}
	timeouts := b.queue("payment-timeouts", nil, orders...)
	require.NoError(b.t, b.queue("newsletters", nil, make([]dueq.Message, 320)...).Pause(b.ctx))
	handle := func(_ context.Context, d *dueq.Delivery) error {
		if <-time.After(40 * time.Millisecond); d.ID%97 == 0 || d.ID%7 == 0 && d.Attempt == 1 {
			return errors.New("503 Service Unavailable")
		}
		return nil
	}
	for _, q := range []*dueq.Queue{webhooks, timeouts} {
		go func() { _ = q.Consume(b.ctx, handle, &dueq.ConsumeOptions{Workers: 8}) }() // it ends with the tab
	}
	go func() {
		for n := 0; b.ctx.Err() == nil; n++ {
			_, _ = webhooks.Enqueue(b.ctx, event) // the store closes under it in the end
			<-time.After(time.Duration(8+min(n%1200, 1200-n%1200)/40) * time.Millisecond)
		}
	}()
}
