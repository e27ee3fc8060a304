//! A chart of each allocator's speed against its peak memory, relative to the system allocator's.

use anyhow::Result;
use plotters::prelude::*;

use super::{PEAK_RSS_MIB, Report, STEP_MS, compute_mean_ratio};
use crate::allocators::{POOL, SYSTEM, is_peer};

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const POOL_COLOUR: RGBColor = RGBColor(0, 114, 178);
const PEER_COLOUR: RGBColor = RGBColor(90, 90, 90);
const FONT: (&str, u32) = ("sans-serif", 17);

impl Report {
    /// The geometric means of the first suite, as an SVG document.
    pub fn to_svg(&self) -> Result<String> {
        let mut svg = String::new();
        self.draw_chart(&mut svg)?;
        Ok(svg)
    }

    fn draw_chart(&self, svg: &mut String) -> Result<()> {
        let rows = Vec::from_iter(self.rows.iter().filter(|row| row.suite == self.rows[0].suite));
        let names = self.allocators.iter().filter(|&&name| name == POOL || is_peer(name));
        let mut points = Vec::from_iter(names.filter_map(|&name| {
            let memory = compute_mean_ratio(&rows, name, SYSTEM, PEAK_RSS_MIB)?.value;
            let speed = compute_mean_ratio(&rows, SYSTEM, name, STEP_MS)?;
            Some((name, memory, speed.value, speed.interval.unwrap_or([speed.value; 2])))
        }));
        points.sort_by(|a, b| a.1.total_cmp(&b.1));
        let min_memory = points.iter().map(|point| point.1).fold(1.0, f64::min);
        let max_memory = points.iter().map(|point| point.1).fold(1.0, f64::max);
        let max_speed = points.iter().map(|point| point.3[1]).fold(1.0, f64::max);

        let area = SVGBackend::with_string(svg, (760, 420)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(
                format!("Geometric means of {} workloads, with 95% intervals", rows.len()),
                FONT,
            )
            .margin(12)
            .x_label_area_size(48)
            .y_label_area_size(60)
            .build_cartesian_2d(min_memory - 0.04..max_memory + 0.08, 0.0..max_speed * 1.2)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(FONT)
            .x_desc("Peak RSS over the system allocator's (lower is better)")
            .y_desc("Speed over the system allocator")
            .draw()?;
        for (index, (name, memory, speed, [low, high])) in points.into_iter().enumerate() {
            let colour = if name == POOL { POOL_COLOUR } else { PEER_COLOUR };
            chart.draw_series([ErrorBar::new_vertical(
                memory,
                low,
                speed,
                high,
                colour.filled(),
                9,
            )])?;
            // Neighbours' labels alternate above and below, so that they do not overlap.
            let offset = (-8, if index % 2 == 0 { 14 } else { -28 });
            let label = Text::new(name, offset, FONT.into_font().color(&colour));
            chart.draw_series([EmptyElement::at((memory, speed)) + label])?;
        }
        Ok(area.present()?)
    }
}
