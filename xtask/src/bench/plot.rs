//! The two curves, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::table::Table;
use super::workload::Workload;

type Curve = (&'static str, Vec<(f64, f64)>);

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

pub(super) fn draw(out: &Path, rollbacks: &Table, recoveries: &Table, databases: Option<&Table>) -> Result<()> {
    let rollback = |label, threshold| (label, rollbacks.curve(&[Workload::Distinct.name(), threshold], "rollback_ms"));
    let restart = |label, mode| (label, recoveries.curve(&[Workload::Distinct.name(), mode], "first_read_ms"));
    let ours = [
        vec![
            rollback("default threshold", "65536"),
            rollback("forced inline", "1000000000"),
            rollback("forced deferred", "1"),
        ],
        vec![restart("default: undo after opening", "deferred"), restart("undo before opening", "blocking")],
    ];
    panels(&out.join("constant-time.svg"), "files changed in the transaction", ours)?;
    let Some(databases) = databases else { return Ok(()) };
    let beside = |ours, column| {
        let theirs = super::databases::NAMES.map(|name| (name, databases.curve(&[name], column)));
        std::iter::once(ours).chain(theirs).filter(|(_, points): &Curve| !points.is_empty()).collect()
    };
    let curves = [
        beside(rollback("undo-bin", "65536"), "rollback_ms"),
        beside(restart("undo-bin", "deferred"), "first_read_ms"),
    ];
    panels(&out.join("databases.svg"), "files or rows changed in the transaction", curves)
}

fn panels(path: &Path, x_label: &str, curves: [Vec<Curve>; 2]) -> Result<()> {
    let area = SVGBackend::new(path, (900, 320)).into_drawing_area();
    area.fill(&WHITE)?;
    for ((panel, curves), title) in
        area.split_evenly((1, 2)).iter().zip(curves).zip(["ROLLBACK", "First right read after a crash"])
    {
        let range = |pick: fn(&(f64, f64)) -> f64, room: f64| {
            let all = || curves.iter().flat_map(|(_, points)| points).map(pick);
            (all().fold(f64::MAX, f64::min) / 1.5..all().fold(0., f64::max) * room).log_scale()
        };
        let mut chart = ChartBuilder::on(panel);
        chart.caption(title, ("sans-serif", 20)).margin(12).x_label_area_size(38).y_label_area_size(58);
        let mut chart = chart.build_cartesian_2d(range(|point| point.0, 2.), range(|point| point.1, 4.))?;
        let plain = |value: &f64| format!("{}", (value * 1e4).round() / 1e4);
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x_label).y_desc("ms").label_style(("sans-serif", 14)).max_light_lines(0);
        mesh.x_label_formatter(&plain).y_label_formatter(&plain).draw()?;
        for ((label, points), colour) in curves.iter().zip(COLOURS) {
            let line = LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(2);
            chart
                .draw_series(line)?
                .label(*label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.8))
            .draw()?;
    }
    Ok(area.present()?)
}
