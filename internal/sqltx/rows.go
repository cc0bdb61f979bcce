package sqltx

import (
	"bytes"
	"database/sql/driver"
	"io"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// binaryFormats names the types that database/sql has a Go value for. The
// others come as PostgreSQL's text, as they do from pgx's driver and lib/pq.
var binaryFormats = func() pgx.QueryResultFormatsByOID {
	formats := pgx.QueryResultFormatsByOID{}
	for _, oid := range []uint32{
		pgtype.BoolOID, pgtype.ByteaOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.OIDOID, pgtype.XIDOID, pgtype.CIDOID,
		pgtype.Float4OID, pgtype.Float8OID, pgtype.DateOID, pgtype.TimestampOID, pgtype.TimestamptzOID,
	} {
		formats[oid] = pgx.BinaryFormatCode
	}
	return formats
}()

type rows struct {
	rows pgx.Rows
	// pending is set while the first row has been fetched and not handed out.
	pending bool
}

// newRows fetches the first row, since columns and errors are not known before that.
func newRows(pgxRows pgx.Rows) (driver.Rows, error) {
	r := &rows{rows: pgxRows, pending: pgxRows.Next()}
	if err := pgxRows.Err(); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *rows) Columns() []string {
	var names []string
	for _, field := range r.rows.FieldDescriptions() {
		names = append(names, field.Name)
	}
	return names
}

func (r *rows) ColumnTypeDatabaseTypeName(i int) string {
	if t, known := r.rows.TypeMap().TypeForOID(r.rows.FieldDescriptions()[i].DataTypeOID); known {
		return strings.ToUpper(t.Name)
	}
	return ""
}

func (r *rows) Close() error {
	r.rows.Close()
	return r.rows.Err()
}

func (r *rows) Next(dest []driver.Value) (err error) {
	if !r.pending && !r.rows.Next() {
		if err := r.rows.Err(); err != nil {
			return err
		}
		return io.EOF
	}
	r.pending = false
	fields, types := r.rows.FieldDescriptions(), r.rows.TypeMap()
	for i, raw := range r.rows.RawValues() {
		switch oid := fields[i].DataTypeOID; {
		case raw == nil:
			dest[i] = nil
		case binaryFormats[oid] == pgx.BinaryFormatCode:
			t, _ := types.TypeForOID(oid)
			if dest[i], err = t.Codec.DecodeDatabaseSQLValue(types, oid, fields[i].Format, raw); err != nil {
				return err
			}
		case oid == pgtype.JSONOID || oid == pgtype.JSONBOID || oid == pgtype.XMLOID:
			dest[i] = bytes.Clone(raw)
		default:
			dest[i] = string(raw)
		}
	}
	return nil
}
