//! A plot as SVG. The backend escapes all text.

use itertools::Itertools;
use plotters::{
    coord::Shift,
    element::DashedPathElement,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{GREY, Plot, Point, Series, Style};
use crate::domain::{Error, Result};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = std::result::Result<(), DrawingAreaErrorKind<std::io::Error>>;
type Pixel = (i32, i32);

const WIDTH: i32 = 500;
/// Of the title and of each line of the legend.
const LINE: i32 = 22;
/// About that of a character.
const CHARACTER: i32 = 7;
const LONGEST_NAME: usize = 25;
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const INK: RGBColor = RGBColor(27, 31, 36);
const FAINT: RGBColor = RGBColor(228, 231, 235);
const SHADE: RGBColor = RGBColor(250, 241, 199);

fn colour(look: usize) -> RGBColor {
    if look == GREY { RGBColor(110, 117, 126) } else { COLOURS[look % COLOURS.len()] }
}

/// From nearly white to dark blue, so that lightness alone gives the order.
fn heat(share: f64) -> RGBColor {
    let between = |light: f64, dark: f64| (light + share.clamp(0.0, 1.0) * (dark - light)) as u8;
    RGBColor(between(226.0, 0.0), between(236.0, 56.0), between(246.0, 112.0))
}

fn font() -> TextStyle<'static> {
    ("sans-serif", 16).into_font().color(&INK)
}

/// The end of a name says most. XML has no way to hold control characters.
fn shortened(text: &str, most: usize) -> String {
    let all = text.chars().filter(|c| !c.is_control() && !matches!(c, '\u{fffe}' | '\u{ffff}')).collect_vec();
    if all.len() <= most {
        all.iter().collect()
    } else {
        all[..most / 3].iter().chain(&['…']).chain(&all[all.len() - (most - most / 3 - 1)..]).collect()
    }
}

fn mark(area: &Area<'_>, (x, y): Pixel, look: usize, size: i32) -> Drawn {
    let (style, far) = (colour(look).filled(), size + 1);
    // Four shapes against six colours make twelve looks.
    match look % 4 {
        0 => area.draw(&Circle::new((x, y), size, style)),
        1 => area.draw(&Polygon::new([(x, y - far), (x + far, y + size), (x - far, y + size)], style)),
        2 => area.draw(&Rectangle::new([(x - size, y - size), (x + size, y + size)], style)),
        _ => area.draw(&Polygon::new([(x, y - far), (x + far, y), (x, y + far), (x - far, y)], style)),
    }
}

fn line(area: &Area<'_>, points: Vec<Pixel>, style: Style, look: usize) -> Drawn {
    match style {
        Style::Dashed => area.draw(&DashedPathElement::new(points, 6, 4, colour(look).stroke_width(2))),
        _ => area.draw(&PathElement::new(points, colour(look).stroke_width(2))),
    }
}

#[derive(Clone, Copy)]
enum Key {
    Series(Style, usize),
    Swatch(RGBColor),
    Rule(usize),
}

fn rule(area: &Area<'_>, ends: [Pixel; 2], index: usize) -> Drawn {
    area.draw(&DashedPathElement::new(ends, [30, 2, 6][index % 3], [0, 3, 3][index % 3], INK.stroke_width(1)))
}

impl Plot {
    /// Each key with its text and its place, and the legend's height.
    fn legend(&self) -> (Vec<(Key, String, Pixel)>, i32) {
        let series = self.series.iter().flat_map(|series| match (series.style, series.points[0].range) {
            (Style::Cells, Some([_, most])) => {
                [(0.0, "0".into()), (0.5, (most / 2.0).to_string()), (1.0, format!("{most} {}", series.name))]
                    .map(|(share, text)| (Key::Swatch(heat(share)), text))
                    .into()
            }
            _ if self.series.len() == 1 => Vec::new(),
            (style, _) => vec![(Key::Series(style, series.look), shortened(&series.name, 44))],
        });
        let shade = (!self.shaded.1.is_empty()).then(|| (Key::Swatch(SHADE), self.shaded.0.clone()));
        let rules = self.rules.iter().enumerate().map(|(index, (_, name))| (Key::Rule(index), name.clone()));
        let (mut keys, mut x, mut y) = (Vec::new(), WIDTH, LINE);
        for (key, text) in series.chain(shade).chain(rules) {
            let width = 44 + CHARACTER * text.chars().count() as i32;
            if x + width > WIDTH {
                (x, y) = (2, y + LINE);
            }
            keys.push((key, text, (x, y - 8)));
            x += width;
        }
        (keys, y + 8)
    }

    pub fn svg(&self) -> Result<String> {
        let (legend, top) = self.legend();
        let row = if self.series.len() > 1 { 6 + 9 * self.series.len() as i32 } else { 22 };
        let height = top + self.y.rows().map_or(280, |names| 52 + row * names.len() as i32);
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32)).into_drawing_area();
        self.draw(&area, top, &legend).and_then(|()| area.present()).map_err(Error::internal)?;
        drop(area);
        Ok(svg)
    }

    fn draw(&self, area: &Area<'_>, top: i32, legend: &[(Key, String, Pixel)]) -> Drawn {
        area.fill(&WHITE)?;
        let left = font().pos(Pos::new(HPos::Left, VPos::Center));
        area.draw_text(
            &shortened(&self.title, 60),
            &TextStyle { font: ("sans-serif", 18, FontStyle::Bold).into(), ..left.clone() },
            (2, 12),
        )?;
        for (key, text, (x, y)) in legend.iter().map(|(key, text, (x, y))| (*key, text, (*x, *y))) {
            match key {
                Key::Swatch(fill) => area.draw(&Rectangle::new([(x, y - 6), (x + 18, y + 6)], fill.filled()))?,
                Key::Series(Style::Bars, look) => {
                    area.draw(&Rectangle::new([(x, y - 4), (x + 18, y + 4)], colour(look).filled()))?
                }
                Key::Series(Style::Dots, look) => mark(area, (x + 10, y), look, 4)?,
                Key::Series(style, look) => {
                    line(area, vec![(x, y), (x + 18, y)], style, look)?;
                    (style == Style::Marked).then(|| mark(area, (x + 9, y), look, 4)).transpose()?;
                }
                Key::Rule(index) => rule(area, [(x + 12, y - 8), (x + 12, y + 8)], index)?,
            }
            area.draw_text(text, &left, (x + 24, y))?;
        }

        let (by_rows, points) = (self.y.rows().is_some(), self.series.iter().flat_map(|series| &series.points));
        let ranges = self
            .series
            .iter()
            .filter(|series| series.style != Style::Cells)
            .flat_map(|series| &series.points)
            .flat_map(|point| point.range)
            .flatten();
        let xs = points
            .clone()
            .map(|point| point.x)
            .chain(ranges.clone().filter(|_| by_rows))
            .chain(self.rules.iter().map(|(x, _)| *x));
        let (x, y) = (self.x.fit(xs), self.y.fit(points.map(|point| point.y).chain(ranges)));
        let longest = self
            .y
            .rows()
            .map(|names| names.iter().map(|name| name.chars().count().min(LONGEST_NAME)).max().unwrap_or(0));
        let mut builder = ChartBuilder::on(area);
        builder
            .margin_top(top)
            .margin_right(16)
            .x_label_area_size(44)
            .y_label_area_size(longest.map_or(68, |longest| 20 + (CHARACTER + 1) * longest as i32));
        let mut chart = builder.build_cartesian_2d(x, y)?;
        let (_, down) = chart.plotting_area().get_pixel_range();
        let place = |chart: &ChartContext<'_, _, _>, x: f64, y: f64| -> Pixel { chart.backend_coord(&(x, y)) };
        for [from, to] in &self.shaded.1 {
            area.draw(&Rectangle::new(
                [(place(&chart, *from, 1.0).0, down.start), (place(&chart, *to, 1.0).0, down.end)],
                SHADE.filled(),
            ))?;
        }
        let (x_tick, y_tick) = (|x: &f64| self.x.tick(*x), |y: &f64| shortened(&self.y.tick(*y), LONGEST_NAME));
        let mut mesh = chart.configure_mesh();
        mesh.bold_line_style(FAINT)
            .axis_style(colour(GREY))
            .label_style(font())
            .x_label_formatter(&x_tick)
            .y_label_formatter(&y_tick);
        mesh.x_desc(&self.x.label).y_desc(if by_rows { "" } else { &self.y.label }).draw()?;

        for (index, series) in self.series.iter().enumerate() {
            // Within a row of names, each series has a line of its own.
            let aside = if by_rows { 9 * index as i32 - 9 * (self.series.len() as i32 - 1) / 2 } else { 0 };
            self.draw_series(area, series, &|x, y| (place(&chart, x, y).0, place(&chart, x, y).1 + aside))?;
        }
        self.rules.iter().enumerate().try_for_each(|(index, (x, _))| {
            rule(area, [down.start, down.end].map(|y| (place(&chart, *x, 1.0).0, y)), index)
        })
    }

    fn draw_series(
        &self,
        area: &Area<'_>,
        Series { style, look, points, .. }: &Series,
        at: &dyn Fn(f64, f64) -> Pixel,
    ) -> Drawn {
        let ends = |point: &Point| {
            point
                .range
                .map(|range| range.map(|end| if self.y.rows().is_some() { at(end, point.y) } else { at(point.x, end) }))
        };
        if matches!(style, Style::Line | Style::Dashed | Style::Marked) {
            let band = points.iter().filter_map(ends).collect_vec();
            let outline = band.iter().map(|ends| ends[0]).chain(band.iter().rev().map(|ends| ends[1])).collect_vec();
            if !band.is_empty() {
                area.draw(&Polygon::new(outline, colour(*look).mix(0.18).filled()))?;
            }
            line(area, points.iter().map(|point| at(point.x, point.y)).dedup().collect(), *style, *look)?;
        }
        points.iter().try_for_each(|point| match (style, at(point.x, point.y)) {
            (Style::Cells, _) => {
                let fill = heat(point.range.map_or(0.0, |[value, most]| value / most)).filled();
                area.draw(&Rectangle::new([at(point.x - 0.5, point.y + 0.5), at(point.x + 0.5, point.y - 0.5)], fill))
            }
            (Style::Bars, (x, y)) => {
                let (zero, half) = (at(0.0, point.y).0, if self.series.len() > 1 { 4 } else { 7 });
                area.draw(&Rectangle::new(
                    [(x.min(zero), y - half), (x.max(zero) + 1, y + half)],
                    colour(*look).filled(),
                ))
            }
            (Style::Dots, pixel) => {
                ends(point).map_or(Ok(()), |ends| line(area, ends.into(), Style::Line, *look))?;
                mark(area, pixel, *look, 4)
            }
            (_, pixel) if *style == Style::Marked || points.len() == 1 => mark(area, pixel, *look, 3),
            _ => Ok(()),
        })
    }
}
