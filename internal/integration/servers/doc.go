// Package servers starts the real servers that the integration tests need, on loopback, from local binaries. A missing
// binary fails the test and says how to install it.
//
// With WAYBILL_TEST_DOCKER=1, servers that a test only connects to run in containers. A [Cluster] and [PgBouncer]
// always run from local binaries, since they work on each other's files, ports and processes.
//
// Functions that take a test clean up when it ends. Those that take a context are for programs, and return something
// to Close.
package servers
