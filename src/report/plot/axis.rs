//! A plot's axes: their ranges, their ticks and how those are written.

use std::ops::Range;

use itertools::Itertools;
use plotters::coord::{
    ranged1d::{DefaultFormatting, KeyPointHint, Ranged},
    types::RangedCoordf64,
};

/// A logarithmic axis reaches at most this many decades below its highest value, where it pins what is smaller.
const DECADES: f64 = 24.0;

#[derive(Clone, PartialEq)]
enum Scale {
    Linear,
    Whole,
    Percent,
    Log,
    /// Place 0 is the first, at the top.
    Names(Vec<String>),
}

#[derive(Clone)]
pub struct Axis {
    pub label: String,
    scale: Scale,
    /// What it shows even if no point is there.
    spanning: Vec<f64>,
}

impl Axis {
    fn new(label: &str, scale: Scale) -> Self {
        Self { label: label.into(), scale, spanning: Vec::new() }
    }

    pub fn linear(label: &str) -> Self {
        Self::new(label, Scale::Linear)
    }

    pub fn whole(label: &str) -> Self {
        Self::new(label, Scale::Whole)
    }

    /// Of values that are shares of 1.
    pub fn percent(label: &str) -> Self {
        Self::new(label, Scale::Percent)
    }

    pub fn log(label: &str) -> Self {
        Self::new(label, Scale::Log)
    }

    pub fn names(label: &str, names: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::new(label, Scale::Names(names.into_iter().map(|name| name.to_string()).collect()))
    }

    pub fn spanning(self, low: f64, high: f64) -> Self {
        Self { spanning: vec![low, high], ..self }
    }

    pub(super) fn can_show(&self, value: f64) -> bool {
        self.scale != Scale::Log || value > 0.0
    }

    pub(super) fn rows(&self) -> Option<&[String]> {
        if let Scale::Names(names) = &self.scale { Some(names) } else { None }
    }

    pub(super) fn exactly(&self, value: f64) -> String {
        self.rows().and_then(|names| names.get(value as usize).cloned()).unwrap_or_else(|| value.to_string())
    }

    pub(super) fn tick(&self, value: f64) -> String {
        // Through f32, so that 0.30000000000000004 is 0.3.
        let plain = |value: f64| match value as f32 + 0.0 {
            value if value != 0.0 && !(1e-3..1e4).contains(&value.abs()) => format!("{value:e}"),
            value => value.to_string(),
        };
        match self.scale {
            Scale::Names(_) => self.exactly(value),
            Scale::Percent => plain(100.0 * value) + "%",
            _ => plain(value),
        }
    }

    /// Wide enough for these values.
    pub(super) fn fit(&self, values: impl Iterator<Item = f64>) -> Fitted {
        let log = self.scale == Scale::Log;
        let values = values.chain(self.spanning.clone()).map(|value| if log { value.log10() } else { value });
        let (low, high) = values.filter(|value| value.is_finite()).minmax().into_option().unwrap_or((0.0, 1.0));
        let low = if log { low.max(high - DECADES) } else { low };
        let margin = if high - low > 1e-9 * high.abs() { 0.04 * (high - low) } else { 0.5f64.max(0.1 * high.abs()) };
        let range = match &self.scale {
            Scale::Names(names) => names.len() as f64 - 0.5..-0.5,
            Scale::Whole => low - 0.5..high + 0.5,
            _ => low - margin..high + margin,
        };
        let even = |most: usize| RangedCoordf64::from(range.clone()).key_points(most).into_iter();
        let whole = |most| even(most).filter(|tick| (tick - tick.round()).abs() < 1e-6).map(f64::round);
        let ticks = match &self.scale {
            Scale::Names(names) => (0..names.len()).map(|place| place as f64).collect(),
            Scale::Whole => whole(9).collect(),
            Scale::Log if high - low >= 2.0 => whole(8).map(|power| 10f64.powf(power)).collect(),
            Scale::Log if high - low >= 0.7 => {
                let steps = (low as i32 - 1..=high as i32)
                    .flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10f64.powi(power)));
                steps.filter(|tick| range.contains(&tick.log10())).collect()
            }
            Scale::Log => RangedCoordf64::from(10f64.powf(range.start)..10f64.powf(range.end)).key_points(6),
            // Adding up steps misses zero by a little.
            _ => even(7).map(|tick| if tick.abs() < 1e-6 * margin { 0.0 } else { tick }).collect(),
        };
        Fitted { log, range, ticks }
    }
}

/// An axis as plotters takes it. The range of a logarithmic one is in decades.
pub(super) struct Fitted {
    log: bool,
    range: Range<f64>,
    ticks: Vec<f64>,
}

impl Ranged for Fitted {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let place = if self.log { value.max(f64::MIN_POSITIVE).log10() } else { *value };
        let share = ((place - self.range.start) / (self.range.end - self.range.start)).clamp(0.0, 1.0);
        from + (share * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        if self.log { 10f64.powf(self.range.start)..10f64.powf(self.range.end) } else { self.range.clone() }
    }
}
