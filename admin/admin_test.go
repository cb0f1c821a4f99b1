package admin

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

func serve(t *testing.T, access Access) (http.Handler, *dueq.Queue) {
	store, err := dueq.Open(t.TempDir(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	q, err := store.Queue("q", nil)
	require.NoError(t, err)
	_, err = q.Enqueue(t.Context(), dueq.Message{Body: []byte("secret")})
	require.NoError(t, err)
	h, err := New(store, access)
	require.NoError(t, err)
	return h, q
}

func do(h http.Handler, method, target string, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(method, target, strings.NewReader(`{"body": "x"}`)), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	h.ServeHTTP(w, r)
	return w
}

func answer[T any](t *testing.T, w *httptest.ResponseRecorder) (v T) {
	t.Helper()
	require.Equal(t, http.StatusOK, w.Code, w.Body)
	require.NoError(t, json.Unmarshal(w.Body.Bytes(), &v))
	return v
}

func TestItCannotBeBuiltWithoutBothRules(t *testing.T) {
	for _, access := range []Access{{}, {Read: Anyone}, {Act: Anyone}} {
		_, err := New(new(dueq.Store), access)
		require.ErrorIs(t, err, dueq.ErrInvalid)
	}
}

func TestWhatIsRefusedChangesAndShowsNothing(t *testing.T) {
	for name, c := range map[string]struct {
		access  Access
		method  string // instead of the endpoint's own
		headers []string
		status  int
	}{
		"may not read":   {Access{Nobody, Anyone}, "", nil, http.StatusForbidden},
		"may not act":    {Access{Anyone, Nobody}, http.MethodPost, nil, http.StatusForbidden},
		"GET":            {Access{Anyone, Anyone}, http.MethodGet, nil, http.StatusMethodNotAllowed},
		"another site":   {Access{Anyone, Anyone}, http.MethodPost, []string{"Sec-Fetch-Site", "same-site"}, http.StatusForbidden},
		"another origin": {Access{Anyone, Anyone}, http.MethodPost, []string{"Origin", "https://other.example"}, http.StatusForbidden},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h, q := serve(t, c.access)
				before := q.Stats()
				for endpoint, e := range endpoints {
					method := e.method
					if c.method != "" && e.method == http.MethodPost {
						method = c.method
					} else if c.method != "" {
						require.Equal(t, http.StatusOK, do(h, method, "/api/"+endpoint+"?queue=q&id=1").Code, endpoint)
						continue
					}
					w := do(h, method, "/api/"+endpoint+"?queue=q&id=1&at=1h", c.headers...)
					assert.Equal(t, c.status, w.Code, endpoint)
					assert.NotContains(t, w.Body.String(), "secret")
				}
				assert.Equal(t, before, q.Stats())
			})
		})
	}
}

func TestAnyPrefix(t *testing.T) {
	h, _ := serve(t, Access{Anyone, Nobody})
	for _, prefix := range []string{"/ops/queues", "/api", "/api/queue/x"} {
		for _, mounted := range []http.Handler{h, http.StripPrefix(prefix, h)} {
			assert.Len(t, answer[api.Overview](t, do(mounted, http.MethodGet, prefix+"/api/overview")).Queues, 1)
			index := do(mounted, http.MethodGet, prefix+"/")
			assert.Contains(t, index.Body.String(), "<title>dueq")
			assert.Contains(t, index.Header().Get("Content-Security-Policy"), "default-src 'none'")
			assert.Contains(t, do(mounted, http.MethodGet, prefix+"/app.js").Header().Get("Content-Type"), "javascript")
		}
	}
	assert.Equal(t, "./queues/?a=b", do(h, http.MethodGet, "/ops/queues?a=b").Header().Get("Location"))
}

func TestRequireToken(t *testing.T) {
	inner, _ := serve(t, Access{Anyone, Anyone})
	h := RequireToken("right", inner)
	for _, w := range []*httptest.ResponseRecorder{
		do(h, http.MethodGet, "/"), do(h, http.MethodGet, "/?token=wrong"), do(h, http.MethodGet, "/", "Authorization", "Bearer wrong"),
		do(RequireToken("", inner), http.MethodGet, "/?token="),
	} {
		assert.Equal(t, http.StatusUnauthorized, w.Code)
	}
	assert.Equal(t, http.StatusOK, do(h, http.MethodGet, "/", "Authorization", "Bearer right").Code)
	cookie := do(h, http.MethodGet, "/?token=right").Header().Get("Set-Cookie")
	assert.Contains(t, cookie, "HttpOnly; SameSite=Strict")
	assert.Equal(t, http.StatusOK, do(h, http.MethodGet, "/", "Cookie", strings.Split(cookie, ";")[0]).Code)
}

func TestBadParametersAreNamed(t *testing.T) {
	h, q := serve(t, Access{Anyone, Anyone})
	for target, text := range map[string]string{
		"GET /api/messages?queue=q&limit=-1": "limit", "GET /api/messages?queue=q&state=asleep": "state", "GET /api/message?queue=q": "id",
		"POST /api/redrive?queue=q&all=true&cause=%zz": "escape", "POST /api/reschedule?queue=q&id=1&at=5": "ambiguous",
	} {
		method, path, _ := strings.Cut(target, " ")
		w := do(h, method, path)
		assert.Equal(t, http.StatusBadRequest, w.Code, target)
		assert.Contains(t, w.Body.String(), text)
	}
	assert.Equal(t, 1, q.Stats().Ready)
}

func TestPagesCoverEveryMessageOnce(t *testing.T) {
	h, q := serve(t, Access{Anyone, Anyone})
	_, err := q.EnqueueBatch(t.Context(), []dueq.Message{{Body: []byte(strings.Repeat("€", 100))}, {Body: make([]byte, 1<<20)}, {}})
	require.NoError(t, err)
	var got []string
	for page := (api.Page{}); got == nil || page.Next != ""; {
		page = answer[api.Page](t, do(h, http.MethodGet, "/api/messages?queue=q&limit=2&after="+string(page.Next)))
		for _, m := range page.Messages {
			got = append(got, fmt.Sprint(m.ID, m.Size, len(m.Body), m.Cut))
		}
	}
	assert.Equal(t, []string{"1 6 6 false", "2 300 198 true", "3 1048576 0 true", "4 0 0 false"}, got)
}

func TestAClientThatVanishesCostsItsMessageNoAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, q := serve(t, Access{Anyone, Anyone})
		got, start := answer[api.Received](t, do(h, http.MethodPost, "/api/receive?queue=q")), time.Now()
		d, err := q.Receive(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []any{1, longestHold}, []any{d.Attempt, time.Since(start)})
		assert.Equal(t, http.StatusConflict, do(h, http.MethodPost, "/api/ack?delivery="+got.Token).Code)
	})
}
