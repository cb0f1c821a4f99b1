package dueqnats

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/dueq/dueq"
)

const (
	// patience is how long a request is tried again. It covers the election of a new leader.
	patience   = 30 * time.Second
	tryTimeout = 2 * time.Second
	retryPause = 100 * time.Millisecond
)

// The server's codes that nats.go has no name for.
const (
	codeDuplicateInProcess jetstream.ErrorCode = 10158
	codeSlotInProcess      jetstream.ErrorCode = 10164
	codeStoreFailed        jetstream.ErrorCode = 10077
	codeNoResources        jetstream.ErrorCode = 10023
	codeNoPeers            jetstream.ErrorCode = 10005
	codeAccountFull        jetstream.ErrorCode = 10002
)

// errUnanswered marks a request that the server may have carried out.
var errUnanswered = errors.New("no answer")

var errLagging = errors.New("the stream's leader has not caught up")

// insist repeats a request that is safe to repeat for as long as the cluster is between leaders or out of reach.
func insist[T any](ctx context.Context, request func(context.Context) (T, error)) (T, error) {
	for start := time.Now(); ; time.Sleep(retryPause) {
		try, cancel := context.WithTimeout(ctx, tryTimeout)
		answer, err := request(try)
		cancel()
		switch {
		case err == nil:
			return answer, nil
		case ctx.Err() != nil:
			return answer, ctx.Err()
		case hasCode(err, codeNoResources, codeAccountFull):
			return answer, fmt.Errorf("%w: %w", dueq.ErrDiskFull, err)
		case !mayPass(err):
			return answer, fmt.Errorf("dueqnats: %w", err)
		case time.Since(start) > patience:
			return answer, fmt.Errorf("dueqnats: %w in %v: %w", errUnanswered, patience, err)
		}
	}
}

func mayPass(err error) bool {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		return api.Code == http.StatusServiceUnavailable && api.ErrorCode != codeStoreFailed && !jetStreamIsOff(err) ||
			hasCode(err, codeDuplicateInProcess, jetstream.JSErrCodeStreamNameInUse)
	}
	return slices.ContainsFunc([]error{
		errLagging, context.DeadlineExceeded, nats.ErrTimeout, nats.ErrNoResponders, nats.ErrDisconnected, nats.ErrReconnectBufExceeded, jetstream.ErrNoStreamResponse,
	}, func(kind error) bool { return errors.Is(err, kind) })
}

func jetStreamIsOff(err error) bool {
	return hasCode(err, jetstream.JSErrCodeJetStreamNotEnabled, jetstream.JSErrCodeJetStreamNotEnabledForAccount)
}

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(codes, api.ErrorCode)
}

// changed dresses the error of a request that changes something.
func changed(err error) error {
	if errors.Is(err, errUnanswered) || errors.Is(err, nats.ErrConnectionClosed) {
		return fmt.Errorf("%w: %w", dueq.ErrOutcomeUnknown, err)
	}
	return err
}
