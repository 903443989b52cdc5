//! Tables of results.

use std::path::Path;

use anyhow::Result;

const INVALID: &str = "INVALID";

pub(super) struct Table {
    name: &'static str,
    title: &'static str,
    /// The first is the header.
    rows: Vec<Vec<String>>,
}

/// Three significant digits, or all that are before the point.
pub(super) fn figure(value: f64) -> String {
    format!("{value:.*}", (2. - value.abs().log10().floor()).clamp(0., 4.) as usize)
}

pub(super) fn validity(is_valid: bool) -> String {
    if is_valid { "right" } else { INVALID }.into()
}

pub(super) fn millis(since: std::time::Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

/// One quantity over the trials.
#[derive(Default)]
pub(super) struct Samples(Vec<f64>);

impl Samples {
    pub(super) fn add(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|&other| other < value), value);
    }

    pub(super) fn middle(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    pub(super) fn median(&self) -> String {
        figure(self.middle())
    }

    pub(super) fn spread(&self) -> String {
        format!("{}-{}", figure(self.0[0]), figure(self.0[self.0.len() - 1]))
    }
}

impl Table {
    pub(super) fn new(name: &'static str, title: &'static str, header: &[&str]) -> Table {
        Table { name, title, rows: vec![header.iter().map(|&name| name.into()).collect()] }
    }

    pub(super) fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }

    pub(super) fn is_valid(&self) -> bool {
        self.rows.iter().flatten().all(|cell| cell != INVALID)
    }

    /// N and `column`, of the valid rows whose first cells are `key`.
    pub(super) fn curve(&self, key: &[&str], column: &str) -> Vec<(f64, f64)> {
        let cell = |row: &[String], name| row[self.rows[0].iter().position(|header| header == name)?].parse().ok();
        let rows = self.rows.iter().filter(|row| row[..key.len()] == *key && !row.iter().any(|cell| cell == INVALID));
        rows.filter_map(|row| cell(row, "N").zip(cell(row, column))).collect()
    }

    pub(super) fn number(&self, key: &[&str], column: &str) -> Option<f64> {
        self.curve(key, column).first().map(|&(_, value)| value)
    }

    pub(super) fn publish(&self, out: &Path) -> Result<()> {
        let width = |column: usize| self.rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        println!("\n{}", self.title);
        for row in &self.rows {
            let cells: Vec<_> =
                row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}", width(column))).collect();
            println!("  {}", cells.join("  ").trim_end());
        }
        let tsv: String = self.rows.iter().map(|row| row.join("\t") + "\n").collect();
        Ok(std::fs::write(out.join(self.name).with_extension("tsv"), tsv)?)
    }
}
