version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errname
    - errorlint
    - gocritic
    - godoclint
    - intrange
    - misspell
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    testifylint:
      disable: [require-error] # it asks for require in handlers, which run on other goroutines
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: unused-parameter
        - name: receiver-naming
        - name: error-strings
        - name: unreachable-code
        - name: function-length
          arguments: [0, 70]
          exclude: [TEST]
  exclusions:
    # The Close of a file that was only read, and printing, have nothing to report.
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/dueq/dueq]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
