package servers

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

// The login of a broker with [KafkaConfig.Secure], under every mechanism.
const (
	KafkaUser     = "waybill"
	KafkaPassword = "waybill-secret"
)

var kafkaSecuritySettings = map[string]string{
	"ssl.keystore.type":                    "PEM",
	"ssl.keystore.location":                "broker.pem",
	"ssl.truststore.type":                  "PEM",
	"ssl.truststore.location":              "client.pem",
	"listener.name.mutual.ssl.client.auth": "required",
	"sasl.enabled.mechanisms":              "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",

	"listener.name.login.plain.sasl.jaas.config": "org.apache.kafka.common.security.plain.PlainLoginModule required " +
		"user_" + KafkaUser + `="` + KafkaPassword + `";`,
	"listener.name.login.scram-sha-256.sasl.jaas.config": "org.apache.kafka.common.security.scram.ScramLoginModule required;",
	"listener.name.login.scram-sha-512.sasl.jaas.config": "org.apache.kafka.common.security.scram.ScramLoginModule required;",
}

var kafkaScramUsers = []string{
	"--add-scram", "SCRAM-SHA-256=[name=" + KafkaUser + ",password=" + KafkaPassword + "]",
	"--add-scram", "SCRAM-SHA-512=[name=" + KafkaUser + ",password=" + KafkaPassword + "]",
}

// kafkaCredentials are two self-signed certificates. Broker and client each trust the other's.
type kafkaCredentials struct{ broker, client tls.Certificate }

// TLS returns a config that trusts a broker with [KafkaConfig.Secure].
func (c *kafkaCredentials) TLS() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(c.broker.Leaf)
	return &tls.Config{RootCAs: roots}
}

// MutualTLS adds the client certificate that the broker trusts.
func (c *kafkaCredentials) MutualTLS() *tls.Config {
	config := c.TLS()
	config.Certificates = []tls.Certificate{c.client}
	return config
}

func newKafkaCredentials(dir string) (*kafkaCredentials, error) {
	broker, brokerErr := writeCertificate(dir, "broker")
	client, clientErr := writeCertificate(dir, "client")
	return &kafkaCredentials{broker, client}, errors.Join(brokerErr, clientErr)
}

// writeCertificate puts a new key and its certificate for loopback in name.pem.
func writeCertificate(dir, name string) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	certificate, certificateErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})...)
	if err := errors.Join(certificateErr, keyErr, os.WriteFile(filepath.Join(dir, name+".pem"), text, 0o644)); err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(text, text)
}
