package app

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/parcelflow/waybill/examples/parcelflow/order"
)

// Client calls the Order service at URL as one of [FakeUsers].
type Client struct{ URL, User string }

// Place places an order.
func (c Client) Place(ctx context.Context, key string, request order.Request) (order.Order, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return order.Order{}, err
	}
	return c.post(ctx, "/v1/orders", key, body)
}

// Cancel cancels an order.
func (c Client) Cancel(ctx context.Context, id string) (order.Order, error) {
	return c.post(ctx, "/v1/orders/"+id+"/cancel", "", nil)
}

func (c Client) post(ctx context.Context, path, key string, body []byte) (answer order.Order, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.URL+path, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	request.Header.Set("Authorization", "Bearer "+c.User)
	request.Header.Set("Idempotency-Key", key)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusBadRequest {
		text, _ := io.ReadAll(response.Body)
		return answer, fmt.Errorf("POST %s: %s: %s", path, response.Status, bytes.TrimSpace(text))
	}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return answer, err
}
