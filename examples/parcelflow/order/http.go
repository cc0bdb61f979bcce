package order

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/mail"
	"regexp"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/envelope"
)

const maxBodyBytes = 16 << 10

var (
	errInvalid = errors.New("invalid request")
	errNoLogin = errors.New("send a valid token in the header Authorization: Bearer TOKEN")
	country    = regexp.MustCompile(`^[A-Z]{2}$`)
)

// Caller is who sent a request. The tenant comes from the login, never from the request's body or path.
type Caller struct{ Actor, Tenant string }

// Request is the body of POST /v1/orders.
type Request struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
	Country  string `json:"country"`
	Email    string `json:"email"`
	Express  bool   `json:"express,omitzero"`
}

// Handler returns the HTTP API.
func (s *Service) Handler(authenticate func(*http.Request) (Caller, bool)) http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, serve func(*http.Request, Caller) (Order, bool, error)) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			// The events carry this span's trace to every consumer. With otelhttp, drop these lines.
			ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
			ctx, span := otel.Tracer("order-service").Start(ctx, pattern, trace.WithSpanKind(trace.SpanKindServer))
			defer span.End()

			caller, ok := authenticate(r)
			if !ok {
				w.Header().Set("WWW-Authenticate", "Bearer")
				fail(w, errNoLogin)
				return
			}
			if id := r.PathValue("id"); id != "" && envelope.CheckIdentifier("id", id) != nil {
				fail(w, errNotFound)
				return
			}
			r.Body = http.MaxBytesReader(w, r.Body, maxBodyBytes)
			switch order, created, err := serve(r.WithContext(ctx), caller); {
			case err != nil:
				fail(w, err)
			case created:
				w.Header().Set("Location", "/v1/orders/"+order.ID)
				reply(w, http.StatusCreated, order)
			default:
				reply(w, http.StatusOK, order)
			}
		})
	}
	route("POST /v1/orders", func(r *http.Request, caller Caller) (Order, bool, error) {
		key, request, err := parse(r)
		if err != nil {
			return Order{}, false, fmt.Errorf("%w: %w", errInvalid, err)
		}
		return s.place(r.Context(), caller, key, request)
	})
	route("GET /v1/orders/{id}", func(r *http.Request, caller Caller) (Order, bool, error) {
		order, err := s.get(r.Context(), caller, r.PathValue("id"))
		return order, false, err
	})
	route("POST /v1/orders/{id}/cancel", func(r *http.Request, caller Caller) (Order, bool, error) {
		order, err := s.cancel(r.Context(), caller, r.PathValue("id"))
		return order, false, err
	})
	return mux
}

func parse(r *http.Request) (key string, request Request, err error) {
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil {
		return "", request, fmt.Errorf("the body must be an order in JSON: %w", err)
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return "", request, errors.New("the body must be one order and nothing else")
	}
	request.Country = strings.ToUpper(request.Country)
	if !country.MatchString(request.Country) {
		return "", request, errors.New("country must be two letters, such as NL")
	}
	if request.Quantity < 1 || request.Quantity > 1000 {
		return "", request, errors.New("quantity must be from 1 to 1000")
	}
	if _, err := mail.ParseAddress(request.Email); err != nil {
		return "", request, errors.New("email must be an e-mail address")
	}
	key = r.Header.Get("Idempotency-Key")
	err = cmp.Or(
		envelope.CheckIdentifier("Idempotency-Key", key),
		envelope.CheckIdentifier("sku", request.SKU),
		envelope.CheckIdentifier("email", request.Email))
	if bad := (*envelope.FieldError)(nil); errors.As(err, &bad) {
		err = fmt.Errorf("%s %w", bad.Field, bad.Err)
	}
	return key, request, err
}

func fail(w http.ResponseWriter, err error) {
	for known, status := range map[error]int{
		errInvalid:  http.StatusBadRequest,
		errNoLogin:  http.StatusUnauthorized,
		errNotFound: http.StatusNotFound,
		errConflict: http.StatusConflict,
		errSoldOut:  http.StatusUnprocessableEntity,
	} {
		if errors.Is(err, known) {
			reply(w, status, map[string]string{"error": err.Error()})
			return
		}
	}
	slog.Error("order request failed", "error", err)
	reply(w, http.StatusInternalServerError, map[string]string{"error": "something went wrong; it is safe to repeat the request"})
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // It fails only when the client has gone.
}
