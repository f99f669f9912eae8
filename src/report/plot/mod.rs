//! A plot as data. The picture and the CSV are both made from it, so they cannot disagree.

mod axis;
mod draw;

use itertools::Itertools;

pub use self::axis::Axis;
use super::CsvTable;
use crate::domain::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// With its range as a band, as are the next two.
    Line,
    /// For baselines and chance.
    Dashed,
    /// A line with a mark at each point.
    Marked,
    /// With its range as a bar through each.
    Dots,
    /// From zero, along the x axis.
    Bars,
    /// A heat map, with `range` holding each cell's value and the highest that it could be.
    Cells,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// Along the axis that is not one of names, and else along y.
    pub range: Option<[f64; 2]>,
}

pub struct Series {
    name: String,
    style: Style,
    /// Picks a colour and a mark together, so that colour never stands alone.
    look: usize,
    points: Vec<Point>,
}

pub struct Plot {
    /// Of its files.
    pub name: String,
    pub title: String,
    pub caption: String,
    x: Axis,
    y: Axis,
    series: Vec<Series>,
    /// Stretches of the x axis, and what they are.
    shaded: (String, Vec<[f64; 2]>),
    /// Places on the x axis, and what each is.
    rules: Vec<(f64, String)>,
}

/// The look of whatever is only there for comparison.
pub const GREY: usize = usize::MAX;

impl From<(f64, f64)> for Point {
    fn from((x, y): (f64, f64)) -> Self {
        Self { x, y, range: None }
    }
}

impl From<(usize, f64)> for Point {
    fn from((x, y): (usize, f64)) -> Self {
        (x as f64, y).into()
    }
}

impl From<(f64, usize)> for Point {
    fn from((x, y): (f64, usize)) -> Self {
        (x, y as f64).into()
    }
}

impl<T: Into<Point>> From<(T, Option<[f64; 2]>)> for Point {
    fn from((place, range): (T, Option<[f64; 2]>)) -> Self {
        Self { range, ..place.into() }
    }
}

impl Plot {
    pub fn new(name: impl Into<String>, title: impl Into<String>, x: Axis, y: Axis) -> Self {
        let (name, title) = (name.into(), title.into());
        Self {
            name,
            title,
            caption: String::new(),
            x,
            y,
            series: Vec::new(),
            shaded: Default::default(),
            rules: Vec::new(),
        }
    }

    pub fn caption(self, caption: impl Into<String>) -> Self {
        Self { caption: caption.into(), ..self }
    }

    pub fn with(
        mut self,
        name: impl ToString,
        style: Style,
        look: usize,
        points: impl IntoIterator<Item = impl Into<Point>>,
    ) -> Self {
        let points = points.into_iter().map_into().filter(|point: &Point| self.y.can_show(point.y)).collect_vec();
        self.series.extend((!points.is_empty()).then(|| Series { name: name.to_string(), style, look, points }));
        self
    }

    pub fn shade(self, name: &str, stretches: impl IntoIterator<Item = [f64; 2]>) -> Self {
        Self { shaded: (name.into(), stretches.into_iter().collect()), ..self }
    }

    /// Shades some layers.
    pub fn zone(self, name: &str, layers: &[usize]) -> Self {
        self.shade(name, layers.iter().map(|&layer| [layer as f64 - 0.5, layer as f64 + 0.5]))
    }

    pub fn rule(mut self, x: f64, name: impl Into<String>) -> Self {
        self.rules.push((x, name.into()));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    /// A row a point.
    pub fn csv(&self) -> Result<Vec<u8>> {
        let heat = self.series.iter().find(|series| series.style == Style::Cells);
        let [low, high] = heat.map_or(["low", "high"], |series| [&series.name, "out of"]);
        let mut table = CsvTable::new(&["series", &self.x.label, &self.y.label, low, high])?;
        for (series, point) in
            self.series.iter().flat_map(|series| series.points.iter().map(move |point| (series, point)))
        {
            let [low, high] = point.range.map(|range| range.map(|end| end.to_string())).unwrap_or_default();
            table.row(&[series.name.clone(), self.x.exactly(point.x), self.y.exactly(point.y), low, high])?;
        }
        table.finish()
    }
}
