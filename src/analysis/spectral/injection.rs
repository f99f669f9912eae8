//! Split injection: steer with one band of a concept, and see what it costs in fluency.

use std::collections::BTreeMap;

use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Band, Lexicon, Spectrum,
    concept_figures::unit,
    extraction::{Extraction, MeanDifference},
    injection_summary::{InjectionSummary, summarise},
    word_states::single_tokens,
};
use crate::{
    analysis::{
        algebra::{gaussian, generator},
        statistics::quantile,
    },
    domain::{Progress, Result, Rows, ensure, fail, simd},
    engine::{Batch, Model, Pass, Patched, Site, Spanned, Watch},
};

/// The paper's depths, in hundredths of the model's.
const DEPTHS: [usize; 4] = [50, 62, 75, 87];

/// Random directions in each band.
const CONTROLS: usize = 4;

/// Passages' tokens times injections. The default on a set of 27 concepts is about 600,000.
const MAX_ROWS: usize = 50_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlphaScale {
    /// Times the median length of the layer's residual on the passages.
    #[default]
    Relative,
    /// As in the paper.
    Absolute,
}

#[derive(Clone, Debug, Serialize)]
pub struct InjectionSettings {
    pub layers: Option<Vec<usize>>,
    pub alphas: Vec<f64>,
    pub alpha_scale: AlphaScale,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Injection {
    /// How many tokens of the passages are predicted. Every figure is a mean over them.
    pub tokens: usize,
    pub base_log_perplexity: f64,
    pub layers: Vec<InjectedLayer>,
    pub cells: Vec<InjectionCell>,
    /// The same with random directions from each band, named by their number. Their shift is the mean over all concepts.
    pub controls: Vec<InjectionCell>,
    pub summary: Vec<InjectionSummary>,
    pub unusable: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct InjectedLayer {
    pub layer: usize,
    pub median_residual_norm: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct InjectionCell {
    pub concept: String,
    pub band: Band,
    pub layer: usize,
    pub alpha: f64,
    pub log_perplexity_change: f64,
    /// `KL(base ‖ steered)` of the next token.
    pub kl: f64,
    /// The change of the probability of the concept's second words, less that of its first words.
    /// Null unless each list has a word of one token.
    pub shift: Option<f64>,
}

/// One unit direction.
struct Steer {
    name: String,
    control: bool,
    band: Band,
    direction: Vec<f32>,
    /// Each token's weight in the shift. Empty for no shift.
    contrast: Vec<(usize, f64)>,
}

/// A steer at one layer and strength.
struct Trial<'a> {
    steer: &'a Steer,
    layer: usize,
    alpha: f64,
    size: f32,
}

pub struct Injector<'a> {
    pub model: &'a Model,
    pub spectrum: &'a Spectrum,
    pub settings: &'a InjectionSettings,
    pub seed: u64,
}

impl Injector<'_> {
    /// `states` has each word's coordinates in the eigenbasis.
    pub fn run(
        &self,
        lexicon: &Lexicon<'_>,
        states: &Rows,
        passages: &[&str],
        progress: &Progress,
    ) -> Result<Injection> {
        self.spectrum.check_bands(self.spectrum.band_size())?;
        let passages: Vec<_> =
            passages.iter().map(|text| self.model.encode(text)).filter_ok(|tokens| tokens.len() > 1).try_collect()?;
        ensure!(!passages.is_empty(), BadDataset, "no passage has two tokens, so there is nothing to predict");
        let (tokens, (steers, unusable)) =
            (passages.iter().map(|tokens| tokens.len() - 1).sum::<usize>(), self.steers(lexicon, states)?);
        let layers = self.layers()?;
        let rows = tokens * steers.len() * layers.len() * self.settings.alphas.len();
        ensure!(
            rows <= MAX_ROWS,
            TooLarge,
            "the passages' tokens times the injections is {rows}, and the limit is {MAX_ROWS}; use fewer passages, concepts or alphas"
        );
        let layers = self.median_norms(&passages, &layers, &progress.span(0.0, 0.01))?;
        let trials = iproduct!(&layers, &self.settings.alphas, &steers).map(|(at, &alpha, steer)| {
            let scale = if self.settings.alpha_scale == AlphaScale::Relative { at.median_residual_norm } else { 1.0 };
            Trial { steer, layer: at.layer, alpha, size: (alpha * scale) as f32 }
        });
        let (trials, mut base_loss) = (trials.collect_vec(), 0.0);
        let mut sums = vec![[0.0; 3]; trials.len()];
        for (index, passage) in passages.iter().enumerate() {
            let at_once = (self.model.patch_rows() / passage.len()).max(1);
            for (part, (trials, sums)) in trials.chunks(at_once).zip(sums.chunks_mut(at_once)).enumerate() {
                let progress =
                    progress.span(0.01, 1.0).part(index, passages.len()).part(part, (rows / tokens).div_ceil(at_once));
                let loss = self.run_passage(passage, trials, sums, &progress)?;
                base_loss += if part == 0 { loss } else { 0.0 };
            }
        }
        ensure!(
            sums.iter().flatten().all(|sum| sum.is_finite()),
            NumericalFailure,
            "an injection made the logits overflow; use a smaller alpha"
        );
        let (controls, cells): (Vec<_>, Vec<_>) =
            trials.iter().zip(sums).partition_map(|(Trial { steer, layer, alpha, .. }, sums)| {
                let [log_perplexity_change, kl, shift] = sums.map(|sum| sum / tokens as f64);
                let shift = (!steer.contrast.is_empty()).then_some(shift);
                let cell = InjectionCell {
                    concept: steer.name.clone(),
                    band: steer.band,
                    layer: *layer,
                    alpha: *alpha,
                    log_perplexity_change,
                    kl,
                    shift,
                };
                if steer.control { itertools::Either::Left(cell) } else { itertools::Either::Right(cell) }
            });
        let summary = summarise(&cells, &controls, self.seed);
        Ok(Injection {
            tokens,
            base_log_perplexity: base_loss / tokens as f64,
            layers,
            cells,
            controls,
            summary,
            unusable,
        })
    }

    fn layers(&self) -> Result<Vec<usize>> {
        let depth = self.model.spec().layers;
        let layers = self.settings.layers.clone().unwrap_or_else(|| DEPTHS.map(|share| depth * share / 100).into());
        if let Some(layer) = layers.iter().find(|&&layer| layer >= depth) {
            fail!(InvalidRequest, "there is no layer {layer}; the model has layers 0 to {}", depth - 1);
        }
        Ok(layers.into_iter().sorted().dedup().collect())
    }

    fn steers(&self, lexicon: &Lexicon<'_>, states: &Rows) -> Result<(Vec<Steer>, BTreeMap<String, String>)> {
        let (width, tokens) = (self.spectrum.width(), single_tokens(self.model.checkpoint(), lexicon)?);
        let split = |name: String, control: bool, coordinates: &[f32], contrast: Vec<(usize, f64)>| {
            let steers = Band::ALL.map(|band| {
                let (range, mut part) = (band.of(width, self.spectrum.band_size()), Rows::zeros(1, width));
                part.row_mut(0)[range.clone()].copy_from_slice(&unit(&coordinates[range]));
                Steer {
                    name: name.clone(),
                    control,
                    band,
                    direction: self.spectrum.directions(&part).into_values(),
                    contrast: contrast.clone(),
                }
            });
            Some(steers).filter(|steers| steers.iter().all(|steer| steer.direction.iter().all(|x| x.is_finite())))
        };
        let (mut steers, mut unusable) = (Vec::new(), BTreeMap::new());
        for (concept, pairs) in &lexicon.concepts {
            let lists = [0, 1].map(|side| pairs.iter().filter_map(|pair| tokens[pair[side]]).unique().collect_vec());
            let signed =
                lists.iter().zip([-1.0, 1.0]).flat_map(|(list, sign)| list.iter().map(move |&token| (token, sign)));
            let contrast = signed.filter(|_| lists.iter().all(|list| !list.is_empty())).collect();
            match MeanDifference(states)
                .direction(pairs)?
                .and_then(|direction| split(concept.name.clone(), false, &direction, contrast))
            {
                Some(bands) => steers.extend(bands),
                None => drop(
                    unusable.insert(concept.name.clone(), "it has no pairs, or no part in one of the bands".into()),
                ),
            }
        }
        let shifting =
            steers.iter().filter(|steer| steer.band == Band::Top && !steer.contrast.is_empty()).collect_vec();
        let of_all = shifting
            .iter()
            .flat_map(|steer| &steer.contrast)
            .map(|&(token, sign)| (token, sign / shifting.len() as f64))
            .collect_vec();
        let random =
            Rows::from_f64(gaussian(width, CONTROLS, &mut generator(self.seed, "injection controls")).transpose());
        steers.extend(
            random
                .iter()
                .enumerate()
                .filter_map(|(index, direction)| split(index.to_string(), true, direction, of_all.clone()))
                .flatten(),
        );
        Ok((steers, unusable))
    }

    fn median_norms(&self, passages: &[Vec<u32>], layers: &[usize], progress: &Progress) -> Result<Vec<InjectedLayer>> {
        let every_token = passages
            .iter()
            .map(|tokens| Spanned { tokens: tokens.clone(), spans: (0..tokens.len()).map(|at| at..at + 1).collect() });
        let (sites, mut norms) =
            (layers.iter().map(|&layer| Site::Block(layer)).collect_vec(), vec![Vec::new(); layers.len()]);
        self.model.visit_spans(&every_token.collect_vec(), &sites, false, progress, |site, _, state| {
            norms[site].push(f64::from(simd::dot(state, state).sqrt()))
        })?;
        Ok(layers
            .iter()
            .zip(norms)
            .map(|(&layer, norms)| InjectedLayer { layer, median_residual_norm: quantile(norms, 0.5) })
            .collect())
    }

    /// Adds each trial's loss change, KL and shift on one passage to its sums, and gives the passage's own loss.
    /// Each trial joins the pass at its layer, so the layers before it are run once for all.
    fn run_passage(
        &self,
        passage: &[u32],
        trials: &[Trial<'_>],
        sums: &mut [[f64; 3]],
        progress: &Progress,
    ) -> Result<f64> {
        let (mut batch, depth, width) = (Batch::default(), self.model.spec().layers, self.spectrum.width());
        let base = batch.add(&passage[..passage.len() - 1]);
        let mut pass = Pass::start(self.model, &batch)?;
        for layer in 0..depth {
            progress.at(0.5 * layer as f64 / depth as f64)?;
            pass.advance(progress)?;
            let joining = trials.iter().filter(|trial| trial.layer == layer);
            let shifts = Rows::new(
                joining.flat_map(|trial| trial.steer.direction.iter().map(|x| x * trial.size)).collect(),
                width,
            );
            pass.branch(&vec![base.as_slice(); shifts.count()], &shifts)?;
        }
        // Trials come in layer order, so the rows are the passage and then each trial's copy of it.
        let copies = |position: usize| (1..=trials.len()).map(|trial| trial * base.len() + position).collect();
        let positions = base.iter().map(|&position| Patched { base: position, copies: copies(position) }).collect_vec();
        let contrasted = trials.iter().flat_map(|trial| &trial.steer.contrast).map(|(token, _)| *token);
        let watched = contrasted.chain(passage[1..].iter().map(|&token| token as usize)).sorted().dedup().collect_vec();
        let (place, mut base_loss) = (|token: usize| watched.partition_point(|&other| other < token), 0.0);
        let contrast = |trial: &Trial<'_>| {
            trial.steer.contrast.iter().map(|&(token, weight)| (place(token), weight)).collect_vec()
        };
        let contrasts = trials.iter().map(contrast).collect_vec();
        pass.effects(&positions, Watch::Tokens(&watched), &progress.span(0.5, 1.0), |position, effects| {
            let next = place(passage[position + 1] as usize);
            base_loss -= f64::from(effects.base_log_p[next]);
            for ((change, contrast), [loss, kl, shift]) in effects.changes.iter().zip(&contrasts).zip(&mut *sums) {
                let gain = |at: usize| {
                    let before = f64::from(effects.base_log_p[at]);
                    (before + f64::from(change.log_ratios[at])).exp() - before.exp()
                };
                *loss -= f64::from(change.log_ratios[next]);
                *kl += change.kl;
                *shift += contrast.iter().map(|&(at, weight)| weight * gain(at)).sum::<f64>();
            }
        })?;
        Ok(base_loss)
    }
}
