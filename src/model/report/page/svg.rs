//! A chart as one SVG image with its title and legend, shown in the page and offered as a file.

use super::{escaped, joined};

pub const WIDTH: u32 = 540;
const TITLE_HEIGHT: u32 = 24;
const LEGEND_ROW: u32 = 18;
/// About how wide a character of a legend or label is.
pub const CHARACTER: f64 = 6.8;

pub type Colour = (u8, u8, u8);

/// The first eight are told apart with any kind of colour vision (Okabe and Ito), with grey first
/// for `none`. The others are from Paul Tol's schemes.
pub const COLOURS: [Colour; 16] = [
    (90, 90, 90),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
    (140, 110, 20),
    (0, 114, 178),
    (51, 34, 136),
    (136, 34, 85),
    (153, 153, 51),
    (17, 119, 51),
    (238, 102, 119),
    (68, 170, 153),
    (170, 68, 153),
    (187, 187, 187),
];
/// Stands for the ideal, whose line is dashed.
pub const BLACK: Colour = (0, 0, 0);

pub struct Image {
    pub title: String,
    /// SVG elements that fill [`WIDTH`] by `height`.
    pub drawing: String,
    pub height: u32,
    pub legend: Vec<(String, Colour)>,
}

impl Image {
    /// The link needs no script, as it holds the file itself.
    pub fn figure(&self) -> String {
        let svg = self.svg();
        let words = self.title.split(|c: char| !c.is_ascii_alphanumeric());
        let name =
            words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-").to_lowercase();
        format!(
            "<figure>{svg}<a download=\"{name}.svg\" href=\"data:image/svg+xml,{}\">Save as SVG</a></figure>\n",
            percent_encoded(&svg)
        )
    }

    fn svg(&self) -> String {
        let (legend, legend_height) = self.legend(TITLE_HEIGHT + self.height);
        let height = TITLE_HEIGHT + self.height + legend_height;
        let title = text(
            4.0,
            16,
            "font-size=\"14\" font-weight=\"bold\"",
            &self.title,
            8.0,
            f64::from(WIDTH - 8),
        );
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
             viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"12\">\
             <rect width=\"{WIDTH}\" height=\"{height}\" fill=\"white\"/>{title}\
             <g transform=\"translate(0 {TITLE_HEIGHT})\">{}</g>{legend}</svg>",
            self.drawing
        )
    }

    /// In rows from `top` on, and their height.
    fn legend(&self, top: u32) -> (String, u32) {
        const SWATCH: f64 = 22.0;
        let (mut left, mut rows) = (f64::INFINITY, 0);
        let entries = joined(&self.legend, |(label, colour)| {
            let width = SWATCH + CHARACTER * label.chars().count() as f64 + 10.0;
            if left + width > f64::from(WIDTH) {
                (left, rows) = (4.0, rows + 1);
            }
            let (x, y) = (left, top + rows * LEGEND_ROW - 6);
            left += width;
            let dashes = if *colour == BLACK { " stroke-dasharray=\"5 3\"" } else { "" };
            format!(
                "<path d=\"M{x:.0} {}h18\" stroke=\"rgb{colour:?}\" stroke-width=\"3\"{dashes}/>{}",
                y - 4,
                text(x + SWATCH, y, "", label, CHARACTER, f64::from(WIDTH) - SWATCH - 8.0)
            )
        });
        (entries, rows * LEGEND_ROW)
    }
}

/// Squeezed if, at so much for a `character`, it is wider than its `room`.
pub fn text(x: f64, y: u32, attributes: &str, text: &str, character: f64, room: f64) -> String {
    let is_too_long = character * text.chars().count() as f64 > room + 1.0;
    let squeeze = if is_too_long {
        format!(" textLength=\"{room:.0}\" lengthAdjust=\"spacingAndGlyphs\"")
    } else {
        String::new()
    };
    format!("<text x=\"{x:.0}\" y=\"{y}\" {attributes}{squeeze}>{}</text>", escaped(text))
}

fn percent_encoded(text: &str) -> String {
    let mut encoded = String::with_capacity(text.len() * 5 / 4);
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b" ,.-/()=:".contains(&byte) {
            encoded.push(byte.into());
        } else {
            encoded += &format!("%{byte:02X}");
        }
    }
    encoded
}
