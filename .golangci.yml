version: "2"

run:
  relative-path-mode: cfg
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - modernize
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - testableexamples
    - testifylint
    - unconvert
    - usestdlibvars
    - wastedassign

  settings:
    errcheck:
      exclude-functions:
        - (github.com/jackc/pgx/v5.Tx).Rollback # deferred, it fails after every commit
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      enable-default-rules: true
      rules:
        - {name: unused-parameter, disabled: true} # a callback's parameter names document it
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,*testing.B,testing.TB"}]
    testifylint:
      disable: [require-error, float-compare]
    # Which package may import which. Tests may import anything, and anything may import helpers from internal.
    depguard:
      rules:
        bus:
          list-mode: lax
          files: ["${base-path}/bus/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: bus may import only the packages listed for it in .golangci.yml}
        envelope:
          list-mode: lax
          files: ["${base-path}/envelope/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/envelope
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: envelope may import only the packages listed for it in .golangci.yml}
        deadletter:
          list-mode: lax
          files: ["${base-path}/deadletter/**", "!${base-path}/deadletter/console/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/envelope
            - github.com/parcelflow/waybill/deadletter$
            - github.com/parcelflow/waybill/deadletter/internal
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: deadletter may import only the packages listed for it in .golangci.yml}
        outbox:
          list-mode: lax
          files: ["${base-path}/outbox/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/envelope
            - github.com/parcelflow/waybill/deadletter$
            - github.com/parcelflow/waybill/outbox
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: outbox may import only the packages listed for it in .golangci.yml}
        inbox:
          list-mode: lax
          files: ["${base-path}/inbox/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/envelope
            - github.com/parcelflow/waybill/deadletter$
            - github.com/parcelflow/waybill/inbox
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: inbox may import only the packages listed for it in .golangci.yml}
        console:
          list-mode: lax
          files: ["${base-path}/deadletter/console/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/envelope
            - github.com/parcelflow/waybill/deadletter
            - github.com/parcelflow/waybill/outbox
            - github.com/parcelflow/waybill/inbox
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: console may import only the packages listed for it in .golangci.yml}
        waybilltest:
          list-mode: lax
          files: ["${base-path}/waybilltest/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus$
            - github.com/parcelflow/waybill/envelope
            - github.com/parcelflow/waybill/outbox
            - github.com/parcelflow/waybill/inbox
            - github.com/parcelflow/waybill/internal/schema
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: waybilltest may import only the packages listed for it in .golangci.yml}
            - {pkg: github.com/stretchr/testify, desc: users choose their own assertions}
        adapters:
          list-mode: lax
          files: ["${base-path}/adapters/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/bus
            - github.com/parcelflow/waybill/internal
          deny:
            - {pkg: github.com/parcelflow/waybill/, desc: adapters may import only the packages listed for it in .golangci.yml}
            - {pkg: github.com/jackc/pgx, desc: adapters move bytes and know no SQL}
            - {pkg: database/sql, desc: adapters move bytes and know no SQL}
        examples:
          list-mode: lax
          files: ["${base-path}/examples/**", "!$test"]
          allow:
            - github.com/parcelflow/waybill/internal/devserver
          deny:
            - {pkg: github.com/parcelflow/waybill/internal, desc: examples use the public API and the development servers alone}
        core:
          list-mode: lax
          files:
            - "${base-path}/{bus,envelope,deadletter,outbox,inbox,internal}/**"
            - "!${base-path}/bus/bustest/**"
            - "!${base-path}/internal/{bench,integration,devserver,*test}/**"
            - "!${base-path}/{inbox,outbox}/*test/**"
            - "!$test"
          deny:
            - {pkg: github.com/segmentio, desc: &heavy users of outbox and inbox compile in no broker client and no test tool}
            - {pkg: github.com/twmb, desc: *heavy }
            - {pkg: github.com/nats-io, desc: *heavy }
            - {pkg: github.com/ThreeDotsLabs, desc: *heavy }
            - {pkg: github.com/stretchr/testify, desc: *heavy }
            - {pkg: go.opentelemetry.io/otel/sdk, desc: *heavy }
            - {pkg: github.com/parcelflow/waybill/internal/devserver, desc: *heavy }
            - {pkg: github.com/parcelflow/waybill/internal/pgtest, desc: *heavy }

  exclusions:
    presets: [std-error-handling]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/parcelflow/waybill]
