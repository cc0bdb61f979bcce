package envelope

// DataCodec turns an event's data into bytes and back. The header lets a codec
// choose a tenant's key. On Marshal it has no sequence or appended-at yet.
type DataCodec[T any] interface {
	ContentType() string
	Marshal(header Header, data T) ([]byte, error)
	Unmarshal(header Header, encoded []byte) (T, error)
}

// Definition ties one version of an event type to its topic and its Go type.
// Producers and consumers share it. Make one with [Define].
type Definition[T any] struct {
	topic, eventType string
	version          int
	codec            DataCodec[T]
	validate         func(T) error
}

// Define returns the definition of an event whose data is a T in JSON.
// Versions count from 1.
func Define[T any](topic, eventType string, version int) Definition[T] {
	return Definition[T]{topic: topic, eventType: eventType, version: version, codec: JSON[T]{}}
}

// WithCodec returns a copy of d that encodes its data with codec.
func (d Definition[T]) WithCodec(codec DataCodec[T]) Definition[T] {
	d.codec = codec
	return d
}

// WithValidation returns a copy of d that checks its data on append, where a
// failure is an error, and on consume, where it quarantines the event.
func (d Definition[T]) WithValidation(validate func(T) error) Definition[T] {
	d.validate = validate
	return d
}

// Topic returns the topic that the events are published to.
func (d Definition[T]) Topic() string { return d.topic }

// Type returns the event type.
func (d Definition[T]) Type() string { return d.eventType }

// Version returns the event version.
func (d Definition[T]) Version() int { return d.version }

// New returns a draft to append. The data is encoded and checked by the append.
func (d Definition[T]) New(key Key, data T) Draft {
	return Draft{key: key, topic: d.topic, encode: func(h Header) (Event, error) {
		return d.Encode(DomainEvent[T]{Header: h, Data: data})
	}}
}

// Encode validates and encodes the data of e, and gives the result d's topic,
// type, version and content type.
func (d Definition[T]) Encode(e DomainEvent[T]) (Event, error) {
	if err := d.checkDefined(); err != nil {
		return Event{}, err
	}
	if err := d.check(e.Data); err != nil {
		return Event{}, err
	}
	e.Topic, e.EventType, e.EventVersion, e.ContentType = d.topic, d.eventType, d.version, d.codec.ContentType()
	encoded, err := d.codec.Marshal(e.Header, e.Data)
	if err != nil {
		return Event{}, &FieldError{Field: "data", Err: err}
	}
	return Event{Header: e.Header, Data: encoded}, nil
}

// Decode decodes and validates the data of e, which must have d's type and version.
func (d Definition[T]) Decode(e Event) (DomainEvent[T], error) {
	if err := d.checkDefined(); err != nil {
		return DomainEvent[T]{}, err
	}
	if e.EventType != d.eventType || e.EventVersion != d.version {
		return DomainEvent[T]{}, invalid("eventType", "is %s v%d, not %s v%d", e.EventType, e.EventVersion, d.eventType, d.version)
	}
	data, err := d.codec.Unmarshal(e.Header, e.Data)
	if err != nil {
		return DomainEvent[T]{}, &FieldError{Field: "data", Err: err}
	}
	return DomainEvent[T]{Header: e.Header, Data: data}, d.check(data)
}

func (d Definition[T]) checkDefined() error {
	switch {
	case d.codec == nil:
		return invalid("eventType", "the definition has no codec: make it with Define")
	case d.eventType == MarkerType:
		return invalid("eventType", "%s is reserved, and no handler would see it: choose another", MarkerType)
	}
	return nil
}

func (d Definition[T]) check(data T) error {
	if d.validate == nil {
		return nil
	}
	if err := d.validate(data); err != nil {
		return &FieldError{Field: "data", Err: err}
	}
	return nil
}
