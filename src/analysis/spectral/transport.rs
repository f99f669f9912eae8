//! Carrying directions between languages: does whitening by the real Σ beat whitening by a fake?
//!
//! `v' = Ψ_t⁻¹ Q Ψ_s v`, with `Ψ = (Σ + 0.1·I)^(-1/2)` and Q the Procrustes rotation between whitened anchors.

use faer::{Mat, MatRef};
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Spectrum, word_states::Context};
use crate::{
    analysis::{
        algebra::{gaussian, generator, mean_row, orthonormal, select_rows},
        statistics::{PairedTest, mean, prediction_p, ratio},
    },
    datasets::PairedWords,
    domain::{Code, Progress, Result, Rows, ensure, simd},
    engine::{Model, Site},
};

const RIDGE: f64 = 0.1;
const FAKES: usize = 5;
const FOLDS: usize = 5;
const FEWEST_PAIRS: usize = 10;
const MAX_PAIRS: usize = 5000;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Transport {
    /// The translation pairs used, in the order of each method's `cosines`.
    pub pairs: Vec<[String; 2]>,
    /// Pairs in which a word stands in none of its contexts.
    pub unusable: Vec<[String; 2]>,
    /// No map at all: what a method must beat to have done anything.
    pub identity: TransportScore,
    /// Procrustes with no whitening.
    pub naive: TransportScore,
    pub whitened: TransportScore,
    /// Whitened with the true eigenvalues and random eigenvectors, averaged over five draws.
    pub fake: TransportScore,
    /// The difference of cosines, paired by translation pair.
    pub whitened_less_naive: Option<PairedTest>,
    pub whitened_less_fake: AgainstFakes,
}

/// All pairs share a fake, so the unit of this test is a fake and not a pair.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AgainstFakes {
    pub difference: f64,
    /// Each fake's mean cosine.
    pub fakes: Vec<f64>,
    /// Whether the real covariance's mean cosine could be that of one more fake.
    pub p: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TransportScore {
    /// The mean cosine between a held-out word, carried over, and its translation.
    pub cosine: f64,
    /// The share of pairs on which it beats `naive`.
    pub win_rate: f64,
    pub cosines: Vec<f64>,
}

/// Each usable pair's two mean states.
pub struct Anchors {
    pairs: Vec<[String; 2]>,
    unusable: Vec<[String; 2]>,
    sides: [Mat<f64>; 2],
}

impl Anchors {
    /// A word's state in a context is the mean of the tokens that overlap its last occurrence.
    pub fn read(
        model: &Model,
        all: &[PairedWords],
        contexts_per_word: Option<usize>,
        context: Context,
        progress: &Progress,
    ) -> Result<Self> {
        ensure!(
            all.len() <= MAX_PAIRS,
            TooLarge,
            "there are {} translation pairs, and the limit is {MAX_PAIRS}",
            all.len()
        );
        let (mut sequences, mut owners, mut pairs, mut unusable) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for pair in all {
            progress.check()?;
            let [first, second] = [false, true].map(|second| {
                let (word, texts) = pair.side(second);
                let found = texts.iter().filter_map(|text| {
                    text.rfind(word).map(|at| context.within(model, text, std::slice::from_ref(&(at..at + word.len()))))
                });
                found
                    .filter_map_ok(|(sequence, found)| found[0].then_some(sequence))
                    .take(contexts_per_word.unwrap_or(usize::MAX))
                    .collect::<Result<Vec<_>>>()
            });
            let (sides, words) = ([first?, second?], [pair.word0.clone(), pair.word1.clone()]);
            if sides.iter().any(Vec::is_empty) {
                unusable.push(words);
                continue;
            }
            for (side, own) in sides.into_iter().enumerate() {
                owners.extend(vec![(side, pairs.len(), (own.len() as f32).recip()); own.len()]);
                sequences.extend(own);
            }
            pairs.push(words);
        }
        ensure!(
            pairs.len() >= FEWEST_PAIRS,
            BadDataset,
            "transport needs {FEWEST_PAIRS} translation pairs whose words stand in their contexts, and there are {}",
            pairs.len()
        );
        let mut sides = [(); 2].map(|()| Rows::zeros(pairs.len(), model.spec().width));
        model.visit_spans(&sequences, &[Site::Block(model.spec().layers - 1)], true, progress, |_, span, state| {
            let (side, pair, share) = owners[span];
            simd::add_scaled(sides[side].row_mut(pair), share, state);
        })?;
        Ok(Self { pairs, unusable, sides: sides.map(|side| side.to_f64()) })
    }
}

/// Ψ, as the eigenvectors in rows and each one's `sqrt(λ + ridge)`.
struct Whitening {
    vectors: Mat<f64>,
    roots: Vec<f64>,
}

impl Whitening {
    fn new(spectrum: &Spectrum, vectors: Mat<f64>) -> Self {
        Self { vectors, roots: spectrum.values.iter().map(|value| (value + RIDGE).sqrt()).collect() }
    }

    /// Each row times Ψ to the power `-exponent`.
    fn apply(&self, rows: &Mat<f64>, exponent: i32) -> Mat<f64> {
        let coordinates = rows * self.vectors.transpose();
        Mat::from_fn(rows.nrows(), rows.ncols(), |row, column| {
            coordinates[(row, column)] * self.roots[column].powi(exponent)
        }) * &self.vectors
    }
}

/// The rotation that best takes the rows of `from` to those of `to`. With fewer rows than
/// dimensions many do, and this is the one nearest the identity.
fn procrustes(from: MatRef<'_, f64>, to: MatRef<'_, f64>) -> Result<Mat<f64>> {
    let failed = |_| Code::NumericalFailure.because("a singular value decomposition did not converge");
    let fit = (from.transpose() * to).svd().map_err(failed)?;
    let values = fit.S().column_vector();
    let rank = values.iter().take_while(|&&value| value > 1e-10 * values[0]).count();
    let ((left, left_free), (right, right_free)) = (fit.U().split_at_col(rank), fit.V().split_at_col(rank));
    if rank == from.ncols() {
        return Ok(left * right.transpose());
    }
    let rest = (left_free.transpose() * right_free).svd().map_err(failed)?;
    Ok(left * right.transpose() + left_free * rest.U() * (right_free * rest.V()).transpose())
}

/// Each side less the mean of the pairs that are not held out with it: first those kept, then those held out.
fn fold(side: &Mat<f64>, fold: usize) -> [Mat<f64>; 2] {
    let parts = [false, true].map(|held_out| {
        select_rows(side.as_ref(), &(0..side.nrows()).filter(|pair| (pair % FOLDS == fold) == held_out).collect_vec())
    });
    let mean = mean_row(parts[0].as_ref());
    parts.map(|part| Mat::from_fn(part.nrows(), part.ncols(), |row, column| part[(row, column)] - mean[column]))
}

/// Each pair's cosine when its source is carried by `carry(fold)`.
fn cosines(target: &Mat<f64>, carry: impl Fn(usize) -> Result<Mat<f64>> + Sync) -> Result<Vec<f64>> {
    let folds =
        (0..FOLDS).into_par_iter().map(|index| Ok((carry(index)?, fold(target, index)))).collect::<Result<Vec<_>>>()?;
    let cosine = |pair: usize| {
        let (carried, [_, truth]) = &folds[pair % FOLDS];
        let (carried, truth) = (carried.row(pair / FOLDS), truth.row(pair / FOLDS));
        ratio(carried * truth.transpose(), carried.norm_l2() * truth.norm_l2()).unwrap_or(0.0)
    };
    Ok((0..target.nrows()).map(cosine).collect())
}

fn aligned(anchors: &Anchors, whitening: Option<&[Whitening; 2]>, progress: &Progress) -> Result<Vec<f64>> {
    let [source, target] = [0, 1].map(|side| {
        whitening.map_or_else(|| anchors.sides[side].clone(), |both| both[side].apply(&anchors.sides[side], -1))
    });
    // The rotation is the identity outside the anchors' span, so it is solved inside it.
    let span = orthonormal(faer::concat![[source], [target]].transpose());
    let (source, target) = (&source * &span, &target * &span);
    cosines(&anchors.sides[1], |index| {
        progress.check()?;
        let ([from, held_out], [to, _]) = (fold(&source, index), fold(&target, index));
        let carried = held_out * procrustes(from.as_ref(), to.as_ref())? * span.transpose();
        Ok(whitening.map_or_else(|| carried.clone(), |both| both[1].apply(&carried, 1)))
    })
}

/// Uniform over rotations, up to the signs of its rows, which Ψ does not depend on.
fn random_eigenvectors(width: usize, seed: u64, purpose: &str) -> Mat<f64> {
    orthonormal(gaussian(width, width, &mut generator(seed, purpose)).as_ref()).transpose().to_owned()
}

pub fn transport(anchors: Anchors, spectra: [&Spectrum; 2], seed: u64, progress: &Progress) -> Result<Transport> {
    let identity = cosines(&anchors.sides[1], |index| Ok(fold(&anchors.sides[0], index)[1].clone()))?;
    let naive = aligned(&anchors, None, progress)?;
    let whitened = aligned(
        &anchors,
        Some(&spectra.map(|spectrum| Whitening::new(spectrum, spectrum.vectors.to_f64()))),
        progress,
    )?;
    let (mut fake, mut fakes) = (vec![0.0; naive.len()], Vec::new());
    for draw in 0..FAKES {
        progress.step(draw + 2, FAKES + 2)?;
        let both = [0, 1].map(|side| {
            Whitening::new(
                spectra[side],
                random_eigenvectors(spectra[side].width(), seed, &format!("fake {draw} {side}")),
            )
        });
        let cosines = aligned(&anchors, Some(&both), progress)?;
        fakes.extend(mean(cosines.iter().copied()));
        fake.iter_mut().zip(cosines).for_each(|(sum, cosine)| *sum += cosine / FAKES as f64);
    }
    let score = |cosines: &[f64]| TransportScore {
        cosine: mean(cosines.iter().copied()).unwrap_or(0.0),
        win_rate: cosines.iter().zip(&naive).filter(|(ours, naive)| ours > naive).count() as f64 / naive.len() as f64,
        cosines: cosines.to_vec(),
    };
    let real = score(&whitened).cosine;
    Ok(Transport {
        pairs: anchors.pairs,
        unusable: anchors.unusable,
        identity: score(&identity),
        naive: score(&naive),
        whitened: score(&whitened),
        fake: score(&fake),
        whitened_less_naive: PairedTest::of(&whitened, &naive, seed),
        whitened_less_fake: AgainstFakes {
            difference: real - score(&fake).cosine,
            p: prediction_p(real, &fakes),
            fakes,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_moves_the_anchors_and_nothing_that_it_need_not() {
        let rotation =
            procrustes(faer::mat![[1.0, 0.0, 0.0, 0.0]].as_ref(), faer::mat![[0.6, 0.8, 0.0, 0.0]].as_ref()).unwrap();
        let expected =
            faer::mat![[0.6, 0.8, 0.0, 0.0], [-0.8, 0.6, 0.0, 0.0], [0.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 1.0]];
        assert!((rotation - expected).norm_max() < 1e-12);
    }

    #[test]
    fn languages_that_differ_by_their_covariances_are_aligned_only_by_the_real_ones() {
        let spectra = [0, 1].map(|side| {
            Spectrum::new(
                99,
                (0..8).map(|rank| 50.0 / 3f64.powi(rank)).collect(),
                Rows::from_f64(random_eigenvectors(8, side, "test").as_ref()),
            )
        });
        let meanings = gaussian(60, 8, &mut generator(2, "test"));
        let sides =
            spectra.each_ref().map(|spectrum| Whitening::new(spectrum, spectrum.vectors.to_f64()).apply(&meanings, 1));
        let result = transport(
            Anchors { pairs: Vec::new(), unusable: Vec::new(), sides },
            spectra.each_ref(),
            0,
            &Progress::silent(),
        )
        .unwrap();
        assert!(result.whitened.cosine > 0.99999 && result.naive.cosine < 0.9 && result.fake.cosine < 0.9);
        assert!(result.whitened_less_fake.p.unwrap() < 0.05);
    }
}
