//! Several models' spectral reports side by side.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ConceptFigures, SpectralReport, pos_probing::BandAccuracy, transport::AgainstFakes};
use crate::{
    analysis::statistics::{Correlation, PairedTest, mean},
    checkpoint::Outline,
    domain::ModelName,
};

pub struct Subject {
    pub model: ModelName,
    pub outline: Outline,
    pub report: SpectralReport,
}

/// The paper's cross-model tables.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpectralTable {
    pub models: Vec<SpectralRow>,
    /// For each pair of models, Pearson's r between their concepts' SCM under the difference of means.
    pub scm_correlation: Vec<ModelPair>,
    /// Over models: concept SCM against that of Gaussian directions.
    pub concept_against_random_scm: Option<Correlation>,
    /// Over models: the concepts' Gini less their matched null's.
    pub gini_less_matched_null: Option<PairedTest>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpectralRow {
    pub model: ModelName,
    #[serde(flatten)]
    pub outline: Outline,
    pub tokens: usize,
    pub condition_number: Option<f64>,
    pub top_band_share: f64,
    pub bottom_band_share: f64,
    pub random_gini: Option<f64>,
    pub random_scm: Option<f64>,
    /// The difference of means' SCM less `random_scm`.
    pub scm_gap: Option<f64>,
    pub difference_of_means: Option<Headline>,
    pub probes: Option<Headline>,
    pub unembedding: Option<Headline>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Headline {
    pub gini: f64,
    pub scm: f64,
    pub matched_null_gini: f64,
    pub matched_null_scm: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vocabulary_null_gini: Option<f64>,
    pub p: f64,
    pub concepts: usize,
    /// The concepts that beat their matched null.
    pub concept_specific: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ModelPair {
    pub models: [ModelName; 2],
    /// Null for under three shared concepts, or if one model gives them all the same SCM.
    pub correlation: Option<Correlation>,
}

impl Headline {
    fn of(figures: &Option<ConceptFigures>) -> Option<Self> {
        let figures = figures.as_ref()?;
        let null = &figures.matched_null.as_ref()?.mean;
        Some(Self {
            gini: figures.gini?,
            scm: figures.scm?,
            matched_null_gini: null.gini,
            matched_null_scm: null.scm,
            vocabulary_null_gini: figures.vocabulary_null.as_ref().map(|null| null.mean.gini),
            p: figures.p?,
            concepts: figures.concepts.len(),
            concept_specific: figures
                .concepts
                .iter()
                .filter(|(_, concept)| concept.concept_specific)
                .map(|(name, _)| name.clone())
                .collect(),
        })
    }
}

impl SpectralTable {
    pub fn of(subjects: &[Subject], seed: u64) -> Self {
        let row = |Subject { model, outline, report }: &Subject| {
            let (spectrum, means) = (&report.spectrum, Headline::of(&report.difference_of_means));
            let (random_gini, random_scm) =
                report.random_directions.as_ref().map(|random| (random.mean.gini, random.mean.scm)).unzip();
            SpectralRow {
                model: model.clone(),
                outline: outline.clone(),
                tokens: spectrum.tokens,
                condition_number: spectrum.condition_number,
                top_band_share: spectrum.top_band_share,
                bottom_band_share: spectrum.bottom_band_share,
                random_gini,
                random_scm,
                scm_gap: means.as_ref().zip(random_scm).map(|(means, random)| means.scm - random),
                difference_of_means: means,
                probes: Headline::of(&report.probes),
                unembedding: Headline::of(&report.unembedding),
            }
        };
        let correlate = |[a, b]: [&Subject; 2]| {
            let (ours, theirs) =
                (&a.report.difference_of_means.as_ref()?.concepts, &b.report.difference_of_means.as_ref()?.concepts);
            Correlation::of(
                ours.iter().filter_map(|(name, ours)| Some((ours.figures.scm, theirs.get(name)?.figures.scm))),
            )
        };
        let models = subjects.iter().map(row).collect_vec();
        let (ginis, nulls): (Vec<_>, Vec<_>) = models
            .iter()
            .flat_map(|row| &row.difference_of_means)
            .map(|means| (means.gini, means.matched_null_gini))
            .unzip();
        Self {
            scm_correlation: subjects
                .iter()
                .array_combinations()
                .map(|pair| ModelPair { models: pair.map(|one| one.model.clone()), correlation: correlate(pair) })
                .collect(),
            concept_against_random_scm: Correlation::of(
                models.iter().filter_map(|row| Some((row.difference_of_means.as_ref()?.scm, row.random_scm?))),
            ),
            gini_less_matched_null: PairedTest::of(&ginis, &nulls, seed),
            models,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PosTable {
    pub models: Vec<PosRow>,
    /// Pearson's r between the gap at 10% and the logarithm of the parameter count. It takes three models.
    pub gap_against_size: Option<Correlation>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PosRow {
    pub model: ModelName,
    pub parameters: u64,
    pub full: f64,
    pub bands: Vec<BandAccuracy>,
}

impl PosTable {
    pub fn of(subjects: &[Subject]) -> Self {
        let row = |one: &Subject| {
            let probing = one.report.pos_probing.as_ref()?;
            Some(PosRow {
                model: one.model.clone(),
                parameters: one.outline.parameters,
                full: probing.full.accuracy,
                bands: probing.bands.clone(),
            })
        };
        let models = subjects.iter().filter_map(row).collect_vec();
        Self {
            gap_against_size: Correlation::of(
                models.iter().map(|row| (row.bands[1].gap, (row.parameters as f64).ln())),
            ),
            models,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TransportTable {
    pub models: Vec<TransportRow>,
    /// Over all models' pairs, against naive Procrustes.
    pub whitened_win_rate: Option<f64>,
    pub fake_win_rate: Option<f64>,
    /// The pooled test. Its unit is a model, since one model's pairs share their rotations.
    pub whitened_less_fake: Option<PairedTest>,
}

/// Mean cosines.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TransportRow {
    pub model: ModelName,
    pub identity: f64,
    pub naive: f64,
    pub whitened: f64,
    pub fake: f64,
    pub whitened_less_fake: AgainstFakes,
}

impl TransportTable {
    pub fn of(subjects: &[Subject], seed: u64) -> Self {
        let all = subjects.iter().filter_map(|one| Some((&one.model, one.report.transport.as_ref()?))).collect_vec();
        let models = all.iter().map(|(model, one)| {
            let [identity, naive, whitened, fake] =
                [&one.identity, &one.naive, &one.whitened, &one.fake].map(|score| score.cosine);
            TransportRow {
                model: (*model).clone(),
                identity,
                naive,
                whitened,
                fake,
                whitened_less_fake: one.whitened_less_fake.clone(),
            }
        });
        let (whitened, fake): (Vec<_>, Vec<_>) =
            all.iter().map(|(_, one)| (one.whitened.cosine, one.fake.cosine)).unzip();
        Self {
            models: models.collect(),
            whitened_win_rate: mean(all.iter().map(|(_, one)| one.whitened.win_rate)),
            fake_win_rate: mean(all.iter().map(|(_, one)| one.fake.win_rate)),
            whitened_less_fake: PairedTest::of(&whitened, &fake, seed),
        }
    }
}
