module github.com/parcelflow/waybill/internal/integration

go 1.26.0

replace github.com/parcelflow/waybill => ../..

require github.com/parcelflow/waybill v0.0.0
