package peers

import (
	"database/sql"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"maragu.dev/goqite"
)

// goqite on SQLite.
func init() { register(Peer{Name: "goqite", DrainN: 8_000, Open: openGoqite}) }

// installGoqiteSchema runs the schema file that ships in goqite's module.
func installGoqiteSchema(db *sql.DB) error {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "maragu.dev/goqite").Output()
	if err != nil {
		return fmt.Errorf("goqite's schema is found with go list, so run this in the bench directory: %w", err)
	}
	schema, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "schema_sqlite.sql"))
	if err != nil {
		return err
	}
	_, err = db.Exec(string(schema))
	return err
}

type goqiteQueue struct {
	db      *sql.DB
	q       *goqite.Queue
	workers *background
}

func openGoqite(dir string) (Queue, error) {
	db, fresh, err := openSQLite(dir)
	if err == nil && fresh {
		err = installGoqiteSchema(db)
	}
	if err != nil {
		return nil, err
	}
	return &goqiteQueue{db, goqite.New(goqite.NewOpts{DB: db, Name: "q", Timeout: 30 * time.Second}), newBackground()}, nil
}

func (q *goqiteQueue) Enqueue(m Msg) error {
	return q.q.Send(bg, goqite.Message{Body: m.Body, Delay: delay(m)})
}

func (q *goqiteQueue) EnqueueBatch(ms []Msg) error {
	tx, err := q.db.Begin()
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it fails once committed
	for _, m := range ms {
		if err := q.q.SendTx(bg, tx, goqite.Message{Body: m.Body, Delay: delay(m)}); err != nil {
			return err
		}
	}
	return tx.Commit()
}

// Consume has the shape of goqite's own jobs.Runner (one receiver, n handlers)
// without its gob envelope or its sleep when every handler is busy.
func (q *goqiteQueue) Consume(n int, handle func([]byte)) error {
	next := func() (*goqite.Message, error) { return q.q.ReceiveAndWait(q.workers.ctx, pollInterval) }
	dispatch(q.workers, "goqite", n, 0, next, func(m *goqite.Message) error {
		handle(m.Body)
		return q.q.Delete(bg, m.ID)
	})
	return nil
}

func (q *goqiteQueue) Pending() (n int, err error) {
	err = q.db.QueryRow("select count(*) from goqite").Scan(&n)
	return n, err
}

func (q *goqiteQueue) Close() error {
	q.workers.stop()
	return q.db.Close()
}
