//! The experts' loads as an SVG image: a row for each layer, and a column for each expert.

use std::fmt::{self, Display, Formatter};

use super::LayerUse;

/// The grid's margins and the height of a row, in pixels.
const LEFT: usize = 72;
const TOP: usize = 56;
const ROW: usize = 16;
/// The loads that the legend shows, and the width of each there. Colours stop changing beyond the second and the last.
const LEGEND: [f64; 8] = [0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0];
const SWATCH: usize = 48;

pub(super) struct HeatMap<'a> {
    pub layers: &'a [LayerUse],
    pub title: &'a str,
}

impl Display for HeatMap<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let experts = self.layers.iter().map(|layer| layer.counts.len()).max().unwrap_or(0);
        let cell = (1024 / experts.max(1)).clamp(4, 32);
        let bottom = TOP + ROW * self.layers.len();
        let widest = (cell * experts).max(SWATCH * LEGEND.len()).max(8 * self.title.chars().count());
        let (width, height) = (LEFT + widest + 16, bottom + 80);
        let size = format!(r#"width="{width}" height="{height}" viewBox="0 0 {width} {height}""#);
        writeln!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">"#)?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        writeln!(f, r#"<text x="{LEFT}" y="24" font-size="14">{}</text>"#, escape(self.title))?;
        if self.layers.is_empty() {
            label(f, LEFT, TOP, "The model has no experts.")?;
        } else {
            self.grid(f, experts, cell)?;
            legend(f, bottom + 24)?;
        }
        writeln!(f, "</svg>")
    }
}

impl HeatMap<'_> {
    fn grid(&self, f: &mut Formatter<'_>, experts: usize, cell: usize) -> fmt::Result {
        label(f, 8, TOP - 6, "expert")?;
        for expert in (0..experts).step_by(32_usize.div_ceil(cell).next_power_of_two()) {
            label(f, LEFT + cell * expert, TOP - 6, expert)?;
        }
        for (row, layer) in self.layers.iter().enumerate() {
            let y = TOP + ROW * row;
            label(f, 8, y + 12, format!("layer {}", layer.layer))?;
            for (expert, (count, load)) in layer.counts.iter().zip(layer.loads()).enumerate() {
                let tip = format!("layer {}, expert {expert}: {count} tokens", layer.layer);
                patch(f, [LEFT + cell * expert, y, cell], load, &tip)?;
            }
        }
        Ok(())
    }
}

fn legend(f: &mut Formatter<'_>, y: usize) -> fmt::Result {
    label(f, LEFT, y, "An expert's tokens, as a multiple of an even share")?;
    for (index, load) in LEGEND.into_iter().enumerate() {
        let x = LEFT + SWATCH * index;
        let name = format!("{load}×");
        patch(f, [x, y + 8, SWATCH], load, &name)?;
        label(f, x, y + ROW + 22, name)?;
    }
    Ok(())
}

fn label(f: &mut Formatter<'_>, x: usize, y: usize, text: impl Display) -> fmt::Result {
    writeln!(f, r#"<text x="{x}" y="{y}">{text}</text>"#)
}

/// Draws one cell, coloured by `load`: pale grey at an even share, blue below it and red above, on a logarithmic
/// scale. Black is unused.
fn patch(f: &mut Formatter<'_>, [x, y, width]: [usize; 3], load: f64, tip: &str) -> fmt::Result {
    let level = (load.log2() / 3.0).clamp(-1.0, 1.0);
    let end: [f64; 3] = if level < 0.0 { [30.0, 90.0, 170.0] } else { [180.0, 25.0, 35.0] };
    let [r, g, b] = if load > 0.0 { end.map(|end| (240.0 + (end - 240.0) * level.abs()) as u8) } else { [0; 3] };
    let place = format!(r#"x="{x}" y="{y}" width="{width}" height="{ROW}""#);
    writeln!(f, r##"<rect {place} fill="#{r:02x}{g:02x}{b:02x}"><title>{tip}</title></rect>"##)
}

/// Escapes `text` for an XML element. XML has no way to write most control characters, or the two non-characters.
fn escape(text: &str) -> String {
    let text = text.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
