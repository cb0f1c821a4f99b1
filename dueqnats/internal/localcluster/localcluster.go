// Package localcluster runs three nats-server nodes on loopback, for tests and examples.
package localcluster

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

// Size is the number of nodes.
const Size = 3

// A Cluster keeps its ports and directories when nodes are stopped and started.
type Cluster struct {
	options [Size]server.Options
	nodes   [Size]*server.Server
}

// Start returns a running cluster that stores under dir, and fsyncs every write.
func Start(dir string) (*Cluster, error) {
	ports, err := freePorts(2 * Size)
	if err != nil {
		return nil, err
	}
	var routes []*url.URL
	for _, port := range ports[Size:] {
		routes = append(routes, &url.URL{Scheme: "nats", Host: fmt.Sprint("127.0.0.1:", port)})
	}
	c := new(Cluster)
	for i := range Size {
		c.options[i] = server.Options{
			ServerName: Name(i), Host: "127.0.0.1", Port: ports[i], NoLog: true, NoSigs: true,
			JetStream: true, StoreDir: filepath.Join(dir, Name(i)), SyncAlways: true,
			Cluster: server.ClusterOpts{Name: "local", Host: "127.0.0.1", Port: ports[Size+i]}, Routes: routes,
		}
	}
	if err := c.StartAll(); err != nil {
		c.StopAll()
		return nil, err
	}
	return c, nil
}

// Name returns the i'th node's name.
func Name(i int) string { return fmt.Sprint("node", i) }

func freePorts(n int) (ports []int, err error) {
	for range n {
		l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		if err != nil {
			return nil, err
		}
		defer l.Close()
		ports = append(ports, int(netip.MustParseAddrPort(l.Addr().String()).Port()))
	}
	return ports, nil
}

// StartAll starts the nodes that are not running, and waits until all have joined.
func (c *Cluster) StartAll() (err error) {
	for i := range c.nodes {
		if c.nodes[i] != nil {
			continue
		}
		if c.nodes[i], err = server.NewServer(c.options[i].Clone()); err != nil {
			return err
		}
		c.nodes[i].Start()
	}
	complete := func(n *server.Server) bool { return n.JetStreamIsLeader() && len(n.JetStreamClusterPeers()) == Size }
	for start := time.Now(); !slices.ContainsFunc(c.nodes[:], complete); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			return errors.New("the cluster has not formed in a minute")
		}
	}
	return nil
}

// Stop stops the i'th node.
func (c *Cluster) Stop(i int) {
	if n := c.nodes[i]; n != nil {
		n.Shutdown()
		n.WaitForShutdown()
		c.nodes[i] = nil
	}
}

// StopAll stops every node.
func (c *Cluster) StopAll() {
	for i := range c.nodes {
		c.Stop(i)
	}
}

// Connect returns a connection that moves to another node when its own stops.
func (c *Cluster) Connect() (*nats.Conn, error) {
	var urls []string
	for i := range c.options {
		urls = append(urls, fmt.Sprint("nats://127.0.0.1:", c.options[i].Port))
	}
	return nats.Connect(strings.Join(urls, ","), nats.MaxReconnects(-1), nats.ReconnectWait(100*time.Millisecond))
}
