//go:build linux && race

package limits_test

const raceDetector = true
