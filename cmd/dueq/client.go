package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/admin"
	"github.com/dueq/dueq/internal/api"
)

// A client calls the admin API. For --dir that is served from inside this
// process, so every command has one implementation.
type client struct {
	ctx   context.Context
	http  *http.Client
	base  *url.URL
	token string
}

// How a command opens a directory.
var (
	toLook   = dueq.Options{ReadOnly: true}
	toChange = dueq.Options{MustExist: true}
	toCreate = dueq.Options{}
)

func (a *app) open(opts dueq.Options) (*dueq.Store, error) {
	opts.Logger = slog.New(slog.NewTextHandler(a.stderr, nil))
	return dueq.Open(a.Dir, &opts)
}

// connect calls use with a client for --dir or --url.
func (a *app) connect(opts dueq.Options, use func(*client) error) (err error) {
	if a.URL != "" {
		base, err := url.Parse(a.URL)
		if err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https" {
			return api.Invalidf("--url must begin with http:// or https://")
		}
		// Following a redirect could turn an action into a GET, or hand the token to another server.
		stay := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
		return use(&client{a.ctx, &http.Client{CheckRedirect: stay}, base, cmp.Or(base.Query().Get("token"), a.Token)})
	}
	if a.Dir == "" {
		return api.Invalidf("say which store, with --dir or --url")
	}
	store, err := a.open(opts)
	if errors.Is(err, dueq.ErrLocked) {
		return fmt.Errorf("%w; use --url to reach the service that has it", err)
	} else if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	handler, err := admin.New(store, admin.Access{Read: admin.Anyone, Act: admin.Anyone})
	if err != nil {
		return err
	}
	pipes, server := make(pipeListener), &http.Server{Handler: handler}
	go server.Serve(pipes) //nolint:errcheck // it ends with Close
	defer server.Close()
	inProcess := &http.Client{Transport: &http.Transport{DialContext: pipes.dial}}
	return use(&client{ctx: a.ctx, http: inProcess, base: &url.URL{Scheme: "http", Host: "store"}})
}

// A pipeListener accepts connections that exist only in memory.
type pipeListener chan net.Conn

func (l pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	ours, theirs := net.Pipe()
	l <- theirs
	return ours, nil
}

func (l pipeListener) Accept() (net.Conn, error) {
	if conn := <-l; conn != nil {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l pipeListener) Close() error {
	l <- nil
	return nil
}

func (pipeListener) Addr() net.Addr { return &net.UnixAddr{Name: "store"} }

// params are a request's parameters. Empty ones are left out.
type params map[string]string

func (c *client) send(method, endpoint string, p params, body io.Reader) (*http.Response, error) {
	target, query := c.base.JoinPath("api", endpoint), url.Values{}
	for name, value := range p {
		if value != "" {
			query.Set(name, value)
		}
	}
	target.RawQuery, target.Fragment = query.Encode(), ""
	request, err := http.NewRequestWithContext(c.ctx, method, target.String(), body)
	if err != nil {
		return nil, err
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK && !strings.HasPrefix(response.Header.Get("Content-Type"), "text/") {
		return response, nil
	}
	defer response.Body.Close()
	var failure api.Error
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&failure) == nil && failure.Kind != "" {
		return nil, &failure
	}
	if response.StatusCode == http.StatusUnauthorized || response.StatusCode == http.StatusForbidden {
		return nil, fmt.Errorf("%w: the server answered %s", api.ErrDenied, response.Status)
	}
	return nil, fmt.Errorf("the server answered %s, and not as dueq's admin API does; check --url", response.Status)
}

func call[T any](c *client, method, endpoint string, p params, body io.Reader) (answer T, err error) {
	response, err := c.send(method, endpoint, p, body)
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return answer, err
	}
	return answer, json.Unmarshal(text, &answer)
}

func get[T any](c *client, endpoint string, p params) (T, error) {
	return call[T](c, http.MethodGet, endpoint, p, nil)
}

func post[T any](c *client, endpoint string, p params) (T, error) {
	return call[T](c, http.MethodPost, endpoint, p, nil)
}

// download hands a stream to use, which must read all of it.
func (c *client) download(endpoint string, p params, use func(io.Reader) error) error {
	response, err := c.send(http.MethodGet, endpoint, p, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	return use(api.ReadStream(response.Body))
}
