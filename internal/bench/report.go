package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
)

// result is one comparison, and one line of -json output. With -alone it has no peer and no ratio.
type result struct {
	Case    string `json:"case"`
	Variant string `json:"variant,omitzero"`
	Peer    string `json:"peer,omitzero"`
	// Ratio is above 1 when Waybill is better, and should be Target or more.
	Ratio  float64 `json:"ratio,omitzero"`
	Target float64 `json:"target"`
	// Growth is the cost per unit of a job over that of one a tenth its size: the inverse of Ratio.
	Growth  float64 `json:"growth,omitzero"`
	Unit    string  `json:"unit"`
	Waybill figures `json:"waybill"`
	Against figures `json:"against,omitzero"`
}

// figures sums up the runs of one side. All but Runs, Late and Remark are medians.
type figures struct {
	Name     string    `json:"name"`
	Settings string    `json:"settings,omitzero"`
	Units    int       `json:"units,omitzero"`
	Median   float64   `json:"median"`
	Runs     []float64 `json:"runs,omitzero"`
	// Late is the most events that a run gave up waiting for. Remark is the first run's.
	Late     int     `json:"late,omitzero"`
	Remark   string  `json:"remark,omitzero"`
	Allocs   float64 `json:"allocsPerUnit"`
	WALBytes float64 `json:"walBytesPerUnit"`
	// GoMicros and PostgresMicros are processor time.
	GoMicros       float64 `json:"goMicrosPerUnit"`
	PostgresMicros float64 `json:"postgresMicrosPerUnit"`
	// PeakMB is how far the Go heap rose, garbage included.
	PeakMB float64 `json:"peakHeapMB"`
}

// notes tells what the runs saw besides their figure.
func (f figures) notes() string {
	if f.Late == 0 {
		return f.Remark
	}
	return strings.TrimPrefix(fmt.Sprintf("%s; gave up waiting for %d events", f.Remark, f.Late), "; ")
}

// theLimit is the peer of a case that has a fixed limit to keep.
const theLimit = "the limit"

func (r result) title() string { return strings.TrimSuffix(r.Case+": "+r.Variant, ": ") }

func (r result) met() bool { return r.Ratio >= r.Target && r.Waybill.Late == 0 }

// verdict gives the figure to judge by, what it should be, and whether it is.
func (r result) verdict() (figure, target, outcome string) {
	outcome = "missed"
	if r.met() {
		outcome = "met"
	}
	if r.Growth != 0 {
		return times(r.Growth), fmt.Sprintf("at most %.1fx", 1/r.Target), outcome
	}
	return times(r.Ratio), fmt.Sprintf("%gx", r.Target), outcome
}

func times(ratio float64) string { return fmt.Sprintf("%.2fx", ratio) }

// number writes a figure with separators, and with decimals only if it is small.
func number(value float64) string {
	if value < 100 {
		return strconv.FormatFloat(value, 'g', 3, 64)
	}
	digits := strconv.FormatFloat(value, 'f', 0, 64)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func printJSON(w io.Writer, results []result) (err error) {
	for _, r := range results {
		err = cmp.Or(err, json.NewEncoder(w).Encode(r))
	}
	return err
}

func printText(w io.Writer, results []result) error {
	var b strings.Builder
	for _, r := range results {
		switch figure, target, outcome := r.verdict(); {
		case r.Peer == "":
			fmt.Fprintln(&b, r.title())
		case r.Growth != 0:
			fmt.Fprintf(&b, "%s: cost grew %s (target %s, %s)\n", r.title(), figure, target, outcome)
		default:
			fmt.Fprintf(&b, "%s: %s against %s (target %s, %s)\n", r.title(), figure, r.Peer, target, outcome)
		}
		for _, f := range []figures{r.Waybill, r.Against} {
			if len(f.Runs) > 0 {
				fmt.Fprintf(&b, "    %-26s %9s %s (%s to %s); each: %s µs in Go, %s µs in PostgreSQL, %s allocations, %s B of WAL; heap +%.0f MB\n",
					f.Name, number(f.Median), r.Unit, number(slices.Min(f.Runs)), number(slices.Max(f.Runs)),
					number(f.GoMicros), number(f.PostgresMicros), number(f.Allocs), number(f.WALBytes), f.PeakMB)
			}
			if notes := f.notes(); notes != "" {
				fmt.Fprintf(&b, "        %s\n", notes)
			}
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func describe(w io.Writer, cases []benchCase) error {
	var b strings.Builder
	for _, c := range cases {
		fmt.Fprintf(&b, "%s: %s\n", c.name, c.about)
		for _, s := range c.sides(true) {
			fmt.Fprintf(&b, "    %s: %s\n", s.name, s.settings)
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}

// render turns -json output on standard input into the forms that o asks for.
func render(o options) error {
	if info, err := os.Stdin.Stat(); err == nil && info.Mode()&os.ModeCharDevice != 0 {
		return errNoResults
	}
	results, err := readResults(os.Stdin)
	if err == nil && o.chart != "" {
		err = os.WriteFile(o.chart, []byte(chart(results)), 0o644)
	}
	if err == nil && o.markdown {
		_, err = fmt.Print(markdown(results))
	}
	return err
}

var errNoResults = errors.New("-markdown and -chart need the output of -json, with its ratios, on standard input")

func readResults(r io.Reader) (results []result, err error) {
	for decoder := json.NewDecoder(r); decoder.More(); {
		var res result
		if err := decoder.Decode(&res); err != nil {
			return nil, fmt.Errorf("%w: result %d: %w", errNoResults, len(results)+1, err)
		} else if (res.Ratio <= 0 && res.Waybill.Late == 0) || res.Target <= 0 {
			return nil, fmt.Errorf("%w: result %d has no ratio or no target", errNoResults, len(results)+1)
		}
		results = append(results, res)
	}
	if len(results) == 0 {
		return nil, errNoResults
	}
	return results, nil
}

// markdown writes one table for comparisons with peers, one for growth, and one for fixed limits.
func markdown(results []result) string {
	var comparisons, growth, limits string
	for _, r := range results {
		figure, target, outcome := r.verdict()
		if !r.met() {
			target += ", **" + outcome + "**"
		}
		ours, theirs := number(r.Waybill.Median)+" "+r.Unit, number(r.Against.Median)+" "+r.Unit
		costs := []string{number(r.Waybill.Allocs), number(r.Waybill.WALBytes), fmt.Sprintf("%.0f MB", r.Waybill.PeakMB)}
		switch {
		case r.Peer == theLimit:
			if !r.met() {
				theirs += ", **" + outcome + "**"
			}
			limits += tableRow(r.title(), ours, theirs, r.Waybill.notes())
		case r.Growth != 0:
			growth += tableRow(append([]string{r.title(), r.Waybill.Name, theirs, ours, figure, target}, costs...)...)
		default:
			comparisons += tableRow(append([]string{r.title(), r.Peer, theirs, ours, figure, target}, costs...)...)
		}
	}
	var tables []string
	addTable := func(rows string, headings ...string) {
		if rows != "" {
			headings = append(headings, "Target", "Allocations each", "WAL bytes each", "Peak heap")
			tables = append(tables, tableRow(headings...)+"|---|---|"+strings.Repeat("--:|", len(headings)-2)+"\n"+rows)
		}
	}
	addTable(comparisons, "Case", "Peer", "Peer's median", "Waybill's median", "Ratio")
	addTable(growth, "Case", "Larger job", "Cost at a tenth", "Cost", "Growth")
	if limits != "" {
		tables = append(tables, tableRow("Case", "Measured", "Limit", "Notes")+"|---|--:|--:|---|\n"+limits)
	}
	return strings.Join(tables, "\n")
}

func tableRow(cells ...string) string {
	for i, cell := range cells {
		cells[i] = strings.ReplaceAll(cell, "|", `\|`)
	}
	return "| " + strings.Join(cells, " | ") + " |\n"
}
