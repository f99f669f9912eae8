//! The unembedding covariance Σ, the mean of `γγᵀ` over output-head rows, and its eigenpairs.

use std::ops::Range;

use bytes::Bytes;
use faer::{Row, Scale};
use itertools::Itertools;
use rayon::prelude::*;
use regex::Regex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    analysis::{
        algebra::Eigen,
        bundle::{Bundle, BundleWriter},
    },
    checkpoint::{Checkpoint, Tokenizer},
    domain::{Code, Progress, Result, Rows, ensure},
    engine::Compute,
};

pub const SPECTRUM_VERSION: u32 = 1;

/// Rows of the head that are in memory at once.
const BLOCK: usize = 2048;

#[derive(Serialize, Deserialize)]
struct Description {
    version: u32,
    tokens: usize,
}

pub struct Spectrum {
    pub tokens: usize,
    /// Largest first.
    pub values: Vec<f64>,
    /// A row an eigenvector.
    pub vectors: Rows,
    /// V: the share of the variance in each eigenvector and those before it.
    pub variance: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Band {
    Top,
    Middle,
    Bottom,
}

impl Band {
    pub const ALL: [Self; 3] = [Self::Top, Self::Middle, Self::Bottom];

    /// The top and the bottom are `size` eigenvectors each, and the middle is the rest.
    pub fn of(self, width: usize, size: usize) -> Range<usize> {
        match self {
            Self::Top => 0..size,
            Self::Middle => size..width - size,
            Self::Bottom => width - size..width,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpectrumSummary {
    /// How many rows of the head make the covariance.
    pub tokens: usize,
    pub rank: usize,
    /// Null if the rank is short of the width.
    pub condition_number: Option<f64>,
    /// A tenth of the width, rounded down.
    pub band_size: usize,
    pub top_band_share: f64,
    pub bottom_band_share: f64,
    /// Largest first.
    pub eigenvalues: Vec<f64>,
    /// Where every cumulative `curve` of the report is sampled: after this many eigenvectors,
    pub curve_counts: Vec<usize>,
    /// which hold this share of the variance.
    pub curve_variance: Vec<f64>,
}

impl Spectrum {
    /// The file that is stored. It reads only the output head: all its rows, or those of `tokens`.
    pub fn compute(
        checkpoint: &Checkpoint,
        compute: &Compute,
        tokens: Option<&[usize]>,
        centre: bool,
        progress: &Progress,
    ) -> Result<Vec<u8>> {
        let head = &checkpoint.head()?.weight;
        let (tokens, width) = (tokens.map_or_else(|| (0..head.rows()).collect(), <[_]>::to_vec), head.columns());
        ensure!(
            tokens.len() >= 2,
            BadDataset,
            "only {} of the model's tokens were selected, too few for a spectrum",
            tokens.len()
        );
        ensure!(
            tokens.iter().all(|&token| token < head.rows()),
            BadCheckpoint,
            "the tokenizer has ids that the output head has no rows for"
        );
        let (share, mut sum) = ((tokens.len() as f64).recip(), Row::<f64>::zeros(width));
        let blocks = tokens.chunks(BLOCK).enumerate().map(|(index, block)| {
            progress.step(index * BLOCK, tokens.len() * 3 / 2)?;
            let rows = head.select(block)?;
            for row in rows.iter().filter(|_| centre) {
                sum.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x) * share);
            }
            Ok(rows)
        });
        let mut moment = compute.second_moment(width, blocks)? * Scale(share);
        if centre {
            moment -= sum.transpose() * &sum;
        }
        let eigen = Eigen::of(moment.as_ref())?;
        ensure!(
            eigen.values[0] > 0.0,
            NumericalFailure,
            "the output head's rows do not vary, so they have no spectrum"
        );
        let mut file = BundleWriter::default();
        file.doubles("eigenvalues".into(), vec![width], &eigen.values.iter().map(|value| value.max(0.0)).collect_vec());
        file.matrix("eigenvectors".into(), &Rows::from_f64(eigen.vectors.transpose()));
        file.finish(&Description { version: SPECTRUM_VERSION, tokens: tokens.len() })
    }

    pub fn read(bytes: Bytes) -> Result<Self> {
        let file = Bundle::<Description>::read(bytes)?;
        Ok(Self::new(file.description.tokens, file.doubles("eigenvalues")?, file.matrix("eigenvectors")?))
    }

    pub fn new(tokens: usize, values: Vec<f64>, vectors: Rows) -> Self {
        let total: f64 = values.iter().sum();
        let variance =
            values.iter().scan(0.0, |sum, value| Some(*sum + value / total).inspect(|next| *sum = *next)).collect();
        Self { tokens, values, vectors, variance }
    }

    pub fn width(&self) -> usize {
        self.values.len()
    }

    pub fn band_size(&self) -> usize {
        self.width() / 10
    }

    fn rank(&self) -> usize {
        self.values.iter().take_while(|&&value| value > 1e-12 * self.values[0]).count()
    }

    /// Eigenvectors of a null space are arbitrary, and so would a bottom band be that they make up.
    pub fn check_bands(&self, size: usize) -> Result<()> {
        let (rank, width) = (self.rank(), self.width());
        ensure!(size >= 1, InvalidRequest, "a model of width {width} is too narrow to be cut into bands");
        ensure!(
            width - rank <= size,
            BadDataset,
            "the covariance of {} tokens has rank {rank} of {width}, so its bottom band is arbitrary; use a larger corpus",
            self.tokens
        );
        Ok(())
    }

    /// Each row's coordinates in the eigenbasis.
    pub fn coordinates(&self, rows: &Rows) -> Rows {
        Rows::par_dots(rows.view(), self.vectors.view())
    }

    /// The inverse of [`Self::coordinates`].
    pub fn directions(&self, coordinates: &Rows) -> Rows {
        Rows::par_dots(coordinates.view(), self.vectors.view().transpose())
    }

    /// Even steps in both the count of eigenvectors and their variance, so that neither end is coarse.
    pub fn curve_counts(&self) -> Vec<usize> {
        let by_variance =
            (1..32).map(|step| self.variance.partition_point(|&share| share < f64::from(step) / 32.0) + 1);
        (1..=32).map(|step| (step * self.width()).div_ceil(32)).chain(by_variance).sorted().dedup().collect()
    }

    pub fn summary(&self) -> SpectrumSummary {
        let (width, band_size, curve_counts) = (self.width(), self.band_size(), self.curve_counts());
        let share =
            |band: Band| self.values[band.of(width, band_size)].iter().sum::<f64>() / self.values.iter().sum::<f64>();
        SpectrumSummary {
            tokens: self.tokens,
            rank: self.rank(),
            condition_number: (self.rank() == width).then(|| self.values[0] / self.values[width - 1]),
            band_size,
            top_band_share: share(Band::Top),
            bottom_band_share: share(Band::Bottom),
            eigenvalues: self.values.clone(),
            curve_variance: curve_counts.iter().map(|&count| self.variance[count - 1]).collect(),
            curve_counts,
        }
    }
}

/// The distinct tokens of some texts.
pub fn text_tokens(tokenizer: &Tokenizer, texts: &[&str], progress: &Progress) -> Result<Vec<usize>> {
    let each = texts
        .par_iter()
        .map(|text| progress.check().and_then(|()| tokenizer.bare(text)))
        .collect::<Result<Vec<_>>>()?;
    Ok(each.into_iter().flatten().unique().map(|token| token as usize).sorted().collect())
}

/// A test for tokens that have a letter of this Unicode script, and none of another.
pub fn script_tokens(script: &str) -> Result<impl Fn(&Tokenizer) -> Vec<usize> + use<>> {
    let unknown = || {
        Code::InvalidRequest.because(format!("{script:?} is not a Unicode script; try Latin, Cyrillic, Han or Arabic"))
    };
    let name = Some(script)
        .filter(|name| name.len() <= 40 && name.chars().all(|c| c.is_ascii_alphabetic() || c == '_' || c == ' '))
        .ok_or_else(unknown)?;
    // U+FFFD stands for part of a character, whose script is not known.
    let pattern = Regex::new(&format!(r"^[\p{{sc=Common}}\p{{sc=Inherited}}--\x{{FFFD}}]*(\p{{sc={name}}}[\p{{sc=Common}}\p{{sc=Inherited}}--\x{{FFFD}}]*)+$")).map_err(|_| unknown())?;
    Ok(move |tokenizer: &Tokenizer| {
        tokenizer
            .ordinary_tokens()
            .filter(|&token| pattern.is_match(&tokenizer.text(token)))
            .map(|token| token as usize)
            .collect()
    })
}
