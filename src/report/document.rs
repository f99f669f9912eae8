//! A report: the finding in plain words, then the evidence, the limits and what reproduces it.

use askama::Template;
use base64::{Engine, prelude::BASE64_STANDARD};
use itertools::Itertools;

use super::{plot::Plot, wording::words};
use crate::{
    analysis::attribution::Verdict,
    domain::{Error, Result},
};

/// A report runs no script and fetches nothing.
pub const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/// A page is for reading. The result has the rest.
const MAX_ROWS: usize = 200;

#[derive(Default, Template)]
#[template(path = "report.html")]
pub struct Document {
    pub(super) about: String,
    pub(super) verdict: Option<Verdict>,
    pub(super) headline: String,
    pub(super) finding: Vec<String>,
    pub(super) sections: Vec<Section>,
}

/// Its parts are shown in this order.
#[derive(Default)]
pub(super) struct Section {
    pub title: String,
    /// Until the reader opens it.
    pub folded: bool,
    pub texts: Vec<String>,
    pub points: Vec<String>,
    pub plots: Vec<Plot>,
    pub tables: Vec<Table>,
}

pub(super) struct Table {
    title: String,
    headings: Vec<String>,
    rows: Vec<Vec<String>>,
    /// How each column is set.
    classes: Vec<&'static str>,
    left_out: usize,
}

fn base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

impl Document {
    pub(super) fn new(headline: impl Into<String>) -> Self {
        Self { headline: headline.into(), ..Self::default() }
    }

    /// Starts a section.
    pub(super) fn section(&mut self, title: impl Into<String>) -> &mut Section {
        self.sections.push_mut(Section { title: title.into(), ..Section::default() })
    }

    pub(super) fn limits(&mut self, limits: impl IntoIterator<Item = impl Into<String>>) {
        self.section("What this does not show").points = limits.into_iter().map_into().collect();
    }

    pub fn plots(&self) -> impl Iterator<Item = &Plot> {
        self.sections.iter().flat_map(|section| &section.plots)
    }

    pub fn html(&self) -> Result<String> {
        self.render().map_err(Error::internal)
    }
}

impl Section {
    pub fn text(&mut self, text: impl Into<String>) -> &mut Self {
        self.texts.push(text.into());
        self
    }

    /// One with nothing to show is left out, as is such a table.
    pub fn plot(&mut self, plot: Plot) -> &mut Self {
        self.plots.extend(Some(plot).filter(|plot| !plot.is_empty()));
        self
    }

    pub fn table<const N: usize>(
        &mut self,
        title: impl Into<String>,
        headings: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> &mut Self {
        let mut rows = rows.into_iter().map(Vec::from).collect_vec();
        let left_out = rows.drain(rows.len().min(MAX_ROWS)..).count();
        let class = |column: usize| match rows.iter().map(|row| &row[column]) {
            cells if cells.clone().any(|cell| cell.len() > 28) => "long",
            mut cells => {
                if cells.all(|cell| cell.starts_with(|c: char| c.is_ascii_digit() || "-–<".contains(c))) {
                    "number"
                } else {
                    ""
                }
            }
        };
        let (classes, headings) = ((0..N).map(class).collect(), headings.map(String::from).into());
        self.tables.extend((!rows.is_empty()).then(|| Table {
            title: title.into(),
            headings,
            rows,
            classes,
            left_out,
        }));
        self
    }
}
