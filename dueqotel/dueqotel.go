// Package dueqotel carries a trace from the code that enqueues a message to the
// handler that gets it, however much later and in whichever process. The trace
// context travels in the message's headers, and the spans follow OpenTelemetry's
// conventions for messaging.
//
//	orders := dueqotel.New(nil).Queue(q) // enqueue and consume through this
package dueqotel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/dueq/dueq"
)

// Options configure a [Tracer].
type Options struct {
	// Provider makes the spans. Nil means the global one.
	Provider trace.TracerProvider
	// Propagator writes and reads the headers. Nil means W3C trace context, without
	// baggage: headers are stored, and shown to operators.
	Propagator propagation.TextMapPropagator
}

// A Tracer adds spans to queues and handlers.
type Tracer struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
}

// New returns a Tracer. Nil options are the defaults.
func New(o *Options) *Tracer {
	opts := *cmp.Or(o, &Options{})
	if opts.Provider == nil {
		opts.Provider = otel.GetTracerProvider()
	}
	if opts.Propagator == nil {
		opts.Propagator = propagation.TraceContext{}
	}
	return &Tracer{opts.Provider.Tracer("github.com/dueq/dueq/dueqotel", trace.WithSchemaURL(semconv.SchemaURL)), opts.Propagator}
}

// Queue returns q with its Enqueue, EnqueueBatch and Consume traced.
func (t *Tracer) Queue(q dueq.DelayQueue) dueq.DelayQueue { return tracedQueue{q, t} }

type tracedQueue struct {
	dueq.DelayQueue
	*Tracer
}

func (q tracedQueue) Enqueue(ctx context.Context, m dueq.Message) (dueq.Receipt, error) {
	ctx, span := q.start(ctx, "send", trace.SpanKindProducer, q.Name())
	receipt, err := q.DelayQueue.Enqueue(ctx, q.inject(ctx, m))
	if err == nil {
		span.SetAttributes(semconv.MessagingMessageID(fmt.Sprint(receipt.ID)))
	}
	return receipt, end(span, err)
}

func (q tracedQueue) EnqueueBatch(ctx context.Context, ms []dueq.Message) ([]dueq.Receipt, error) {
	ctx, span := q.start(ctx, "send", trace.SpanKindProducer, q.Name(), trace.WithAttributes(semconv.MessagingBatchMessageCount(len(ms))))
	ms = slices.Clone(ms)
	for i := range ms {
		ms[i] = q.inject(ctx, ms[i])
	}
	receipts, err := q.DelayQueue.EnqueueBatch(ctx, ms)
	return receipts, end(span, err)
}

func (q tracedQueue) Consume(ctx context.Context, h dueq.Handler, opts *dueq.ConsumeOptions) error {
	if h != nil {
		h = q.handler(h)
	}
	return q.DelayQueue.Consume(ctx, h, opts)
}

// Publish is [dueq.Store.Publish], traced.
func (t *Tracer) Publish(ctx context.Context, store *dueq.Store, exchange string, m dueq.Message) ([]dueq.Receipt, error) {
	ctx, span := t.start(ctx, "send", trace.SpanKindProducer, cmp.Or(exchange, m.RoutingKey))
	receipts, err := store.Publish(ctx, exchange, t.inject(ctx, m))
	return receipts, end(span, err)
}

// Process starts the span for a delivery from Receive, as a child of the span
// that sent it. The caller ends it.
func (t *Tracer) Process(ctx context.Context, d *dueq.Delivery) (context.Context, trace.Span) {
	// A message that brings no trace starts one, instead of joining the consumer's own.
	ctx = t.propagator.Extract(trace.ContextWithSpanContext(ctx, trace.SpanContext{}), headers(d.Headers))
	return t.start(ctx, "process", trace.SpanKindConsumer, d.Queue, trace.WithLinks(trace.LinkFromContext(ctx)), trace.WithAttributes(
		semconv.MessagingMessageID(fmt.Sprint(d.ID)), semconv.MessagingMessageBodySize(len(d.Body)),
		attribute.Int("messaging.dueq.message.attempt", d.Attempt),
	))
}

func (t *Tracer) handler(h dueq.Handler) dueq.Handler {
	return func(ctx context.Context, d *dueq.Delivery) (err error) {
		ctx, span := t.Process(ctx, d)
		err = errNoReturn
		defer func() { err = end(span, err) }()
		return h(ctx, d)
	}
}

var errNoReturn = errors.New("the handler panicked or exited")

func (t *Tracer) start(ctx context.Context, operation string, kind trace.SpanKind, destination string, opts ...trace.SpanStartOption) (context.Context, trace.Span) {
	destination = strings.ToValidUTF8(destination, "\uFFFD") // or an exporter would refuse the whole batch
	return t.tracer.Start(ctx, operation+" "+destination, append(opts, trace.WithSpanKind(kind), trace.WithAttributes(
		semconv.MessagingSystemKey.String("dueq"), semconv.MessagingDestinationName(destination),
		semconv.MessagingOperationName(operation), semconv.MessagingOperationTypeKey.String(operation),
	))...)
}

func end(span trace.Span, err error) error {
	if err != nil {
		span.SetAttributes(semconv.ErrorType(err))
		span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "\uFFFD"))
	}
	span.End()
	return err
}

// inject leaves the caller's map alone.
func (t *Tracer) inject(ctx context.Context, m dueq.Message) dueq.Message {
	own := make(headers, len(m.Headers)+1)
	maps.Copy(own, m.Headers)
	t.propagator.Inject(ctx, own)
	m.Headers = own
	return m
}

// headers is a carrier for which letter case does not matter, as for the HTTP headers that they may have been copied from.
type headers map[string]string

func (h headers) Get(name string) string {
	for other, value := range h {
		if strings.EqualFold(other, name) {
			return value
		}
	}
	return ""
}

func (h headers) Set(name, value string) {
	maps.DeleteFunc(h, func(other, _ string) bool { return strings.EqualFold(other, name) })
	h[name] = value
}

func (h headers) Keys() []string { return slices.Collect(maps.Keys(h)) }
