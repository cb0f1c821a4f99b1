package dueqotel_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/dueqotel"
)

type rig struct {
	*dueqotel.Tracer
	spans *tracetest.SpanRecorder
	store *dueq.Store
	queue dueq.DelayQueue
}

func open(t *testing.T, dir string) rig {
	spans := tracetest.NewSpanRecorder()
	tracer := dueqotel.New(&dueqotel.Options{Provider: sdk.NewTracerProvider(sdk.WithSpanProcessor(spans))})
	store, err := dueq.Open(dir, &dueq.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	q, err := store.Queue("orders", nil)
	require.NoError(t, err)
	return rig{tracer, spans, store, tracer.Queue(q)}
}

func TestTraceCrossesARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, headers := t.TempDir(), map[string]string{"Traceparent": "stale"}
		before := open(t, dir)
		_, err := before.queue.Enqueue(t.Context(), dueq.Message{Delay: time.Hour, Headers: headers})
		require.NoError(t, err)
		require.NoError(t, before.store.Close())
		assert.Equal(t, map[string]string{"Traceparent": "stale"}, headers)
		send := before.spans.Ended()[0]
		assert.Equal(t, []any{"send orders", trace.SpanKindProducer}, []any{send.Name(), send.SpanKind()})

		after := open(t, dir)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		require.NoError(t, after.queue.Consume(ctx, func(ctx context.Context, d *dueq.Delivery) error {
			assert.Equal(t, send.SpanContext().TraceID(), trace.SpanContextFromContext(ctx).TraceID())
			switch d.Attempt {
			case 1:
				return errors.New("boom")
			case 2:
				panic("oh no")
			}
			stop()
			return nil
		}, nil))

		require.Len(t, after.spans.Ended(), 3)
		for i, process := range after.spans.Ended() {
			assert.Equal(t, []any{"process orders", trace.SpanKindConsumer}, []any{process.Name(), process.SpanKind()})
			assert.Equal(t, send.SpanContext().SpanID(), process.Parent().SpanID())
			assert.Equal(t, send.SpanContext().SpanID(), process.Links()[0].SpanContext.SpanID())
			assert.Equal(t, i < 2, process.Status().Code == codes.Error)
			assert.Subset(t, process.Attributes(), []attribute.KeyValue{
				attribute.String("messaging.system", "dueq"), attribute.String("messaging.operation.type", "process"),
				attribute.String("messaging.destination.name", "orders"), attribute.String("messaging.message.id", "1"),
			})
		}
	})
}

func TestBatchAndPublishCarryTheTraceToReceive(t *testing.T) {
	r := open(t, t.TempDir())
	_, err := r.queue.EnqueueBatch(t.Context(), []dueq.Message{{}})
	require.NoError(t, err)
	_, err = r.Publish(t.Context(), r.store, "", dueq.Message{RoutingKey: "orders"})
	require.NoError(t, err)
	for _, send := range r.spans.Ended() {
		d, err := r.queue.Receive(t.Context())
		require.NoError(t, err)
		_, span := r.Process(t.Context(), d)
		span.End()
		assert.Equal(t, send.SpanContext().TraceID(), span.SpanContext().TraceID())
	}
	assert.Len(t, r.spans.Ended(), 4)
}
