package admin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/dueq/dueq"
)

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
