package admin

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

// RequireToken lets through only requests that show the token, which must be
// long and random: as a bearer token, or once as the parameter "token", after
// which a browser has it in a cookie. An empty token lets nothing through.
func RequireToken(token string, next http.Handler) http.Handler {
	// Browsers share a host's cookies among its ports, so each token gets a name of its own.
	sum := sha256.Sum256([]byte(token))
	cookieName := fmt.Sprintf("dueq-%x", sum[:4])
	matches := func(shown string) bool {
		return token != "" && subtle.ConstantTimeCompare([]byte(shown), []byte(token)) == 1
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		cookie, noCookie := r.Cookie(cookieName)
		switch {
		case matches(r.URL.Query().Get("token")):
			http.SetCookie(w, &http.Cookie{Name: cookieName, Value: token, HttpOnly: true, Secure: r.TLS != nil, SameSite: http.SameSiteStrictMode})
		case matches(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")):
		case noCookie != nil || !matches(cookie.Value):
			w.Header().Set("WWW-Authenticate", "Bearer")
			writeJSON(w, http.StatusUnauthorized, api.Error{Text: "access denied: the token is missing or wrong", Kind: "denied"})
			return
		}
		next.ServeHTTP(w, r)
	})
}

// A Server is the dashboard on loopback, behind a fresh token.
type Server struct {
	// URL opens the dashboard, and is what the dueq command takes as --url. It holds the token.
	URL string

	server *http.Server
	served chan error
}

// Listen starts a Server on a port of 127.0.0.1, or on any free one if port is
// zero. Whoever has the token may read, and may act if the rule says so.
func Listen(ctx context.Context, store *dueq.Store, port int, act func(*http.Request) bool) (*Server, error) {
	h, err := New(store, Access{Read: Anyone, Act: act})
	if err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return nil, err
	}
	token := rand.Text()
	s := &Server{
		URL:    fmt.Sprintf("http://%s/?token=%s", listener.Addr(), token),
		server: &http.Server{Handler: RequireToken(token, h), ReadHeaderTimeout: 10 * time.Second},
		served: make(chan error, 1),
	}
	go func() {
		defer close(s.served)
		if err := s.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			s.served <- err
		}
	}()
	return s, nil
}

// Close stops the server. It leaves the store open.
func (s *Server) Close() error { return errors.Join(s.server.Close(), <-s.served) }
