//! Each concept's figures beside its nulls, and which concepts beat them.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Figures, NullFigures, Spectrum, extraction::Extraction, gini::Gauge, matched_null::MatchedNull};
use crate::{
    analysis::statistics::{holm, mann_whitney, mean, monte_carlo_p},
    datasets::{Concept, ConceptSet},
    domain::{Error, Progress, Result, Rows},
};

/// What a corrected p-value must not exceed.
const SIGNIFICANT: f64 = 0.05;

/// A concept set's distinct words, and its concepts as pairs of their indices.
pub struct Lexicon<'a> {
    pub words: Vec<&'a str>,
    pub concepts: Vec<(&'a Concept, Vec<[usize; 2]>)>,
}

impl<'a> Lexicon<'a> {
    pub fn new(set: &'a ConceptSet) -> Self {
        let words = set
            .concepts
            .iter()
            .flat_map(|concept| concept.pairs.iter().flatten())
            .map(String::as_str)
            .sorted()
            .dedup()
            .collect_vec();
        let index = |word: &String| words.partition_point(|other| *other < word.as_str());
        let concepts = set
            .concepts
            .iter()
            .map(|concept| (concept, concept.pairs.iter().map(|pair| pair.each_ref().map(index)).collect()))
            .collect();
        Self { words, concepts }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ConceptFigures {
    /// The means over the usable concepts. Null, like the nulls, if there is none.
    pub gini: Option<f64>,
    pub scm: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<f32>,
    pub matched_null: Option<NullFigures>,
    /// Two-sided, for the mean Gini against the matched null. In `by_layer` it is multiplied by the number of layers.
    pub p: Option<f64>,
    /// Whether the concepts together beat the matched null.
    pub concept_specific: bool,
    pub concepts: BTreeMap<String, OneConcept>,
    /// The concepts that could not be used, each with the reason.
    pub unusable: BTreeMap<String, String>,
    pub categories: BTreeMap<String, Figures>,
    pub category_tests: Vec<CategoryTest>,
    /// Probes only: the mean of the concepts' accuracies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// Unembedding only: single random pairs of tokens from the whole vocabulary, the paper's null.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vocabulary_null: Option<NullFigures>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct OneConcept {
    #[serde(flatten)]
    pub figures: Figures,
    pub category: Option<String>,
    /// How many pairs were used.
    pub pairs: usize,
    /// Without curves.
    pub matched_null: NullFigures,
    /// Two-sided, for the Gini against the matched null.
    pub p: f64,
    /// By Holm's method, for the number of concepts.
    pub p_corrected: f64,
    /// Whether `p_corrected` is at most 0.05 and, in `by_layer`, the layer as a whole is specific too.
    pub concept_specific: bool,
    /// Against Gaussian directions, corrected likewise. Random word pairs beat these too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p_gaussian: Option<f64>,
    /// Probes only: cross-validated by pair. Chance is 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
}

/// Mann and Whitney's test between two categories' Gini deviations.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CategoryTest {
    pub categories: [String; 2],
    pub p: f64,
    pub p_corrected: f64,
}

struct Measured<'a> {
    concept: &'a Concept,
    pairs: Vec<[usize; 2]>,
    direction: Vec<f32>,
    figures: Figures,
}

/// What every extraction is measured with.
pub struct Bench<'a> {
    pub spectrum: &'a Spectrum,
    pub lexicon: &'a Lexicon<'a>,
    /// Gaussian directions. With none, no curves are kept either.
    pub gaussian: &'a [Figures],
    /// At how many layers the same question is asked.
    pub layers: usize,
    pub seed: u64,
}

/// Unit directions in the model's own coordinates, by concept.
pub type Directions = BTreeMap<String, Rows>;

impl Bench<'_> {
    pub fn measure<E: Extraction>(&self, extraction: &E, progress: &Progress) -> Result<(ConceptFigures, Directions)> {
        let gauge = Gauge::new(self.spectrum, !self.gaussian.is_empty());
        let (mut measured, mut unusable) = (Vec::new(), BTreeMap::new());
        for (concept, pairs) in &self.lexicon.concepts {
            let pairs =
                pairs.iter().copied().filter(|pair| pair.iter().all(|&word| extraction.knows(word))).collect_vec();
            if pairs.len() < E::FEWEST_PAIRS {
                let reason = format!("it has {} {}, and needs {}", pairs.len(), E::PAIRS, E::FEWEST_PAIRS);
                unusable.insert(concept.name.clone(), reason);
                continue;
            }
            match extraction.direction(&pairs)?.and_then(|direction| Some((gauge.measure(&direction)?, direction))) {
                Some((figures, direction)) => measured.push(Measured { concept, pairs, direction, figures }),
                None => drop(
                    unusable.insert(concept.name.clone(), "its two lists of words do not differ in this model".into()),
                ),
            }
        }
        let pool = measured.iter().flat_map(|one| one.pairs.iter().flatten().copied()).sorted().dedup().collect_vec();
        let null = MatchedNull { extraction, gauge: &gauge, pool: &pool, seed: self.seed, progress };
        let sizes = measured.iter().map(|one| (one.pairs.len(), one.figures.gini)).into_group_map();
        let mut nulls = HashMap::new();
        for (index, (&pairs, ginis)) in sizes.iter().enumerate() {
            progress.step(index, sizes.len())?;
            nulls.insert(pairs, null.of_size(pairs, ginis, measured.len())?);
        }
        let (measured, lacking): (Vec<_>, Vec<_>) =
            measured.into_iter().partition(|one| !nulls[&one.pairs.len()].is_empty());
        unusable.extend(
            lacking
                .iter()
                .map(|one| (one.concept.name.clone(), "random pairs give no direction to compare it with".into())),
        );

        let accuracies: Vec<_> =
            measured.iter().map(|one| progress.check().and_then(|()| extraction.accuracy(&one.pairs))).try_collect()?;
        let nulls = measured.iter().map(|one| nulls[&one.pairs.len()].as_slice()).collect_vec();
        let directions = measured.iter().map(|one| {
            (one.concept.name.clone(), self.spectrum.directions(&Rows::new(unit(&one.direction), one.direction.len())))
        });
        let overall_p = |gini| {
            let drawn =
                null.of_all(&measured.iter().map(|one| one.pairs.as_slice()).collect_vec(), gini, self.layers)?;
            Ok::<_, Error>((monte_carlo_p(gini, drawn.iter().map(|null| null.gini)) * self.layers as f64).min(1.0))
        };
        let p = mean(measured.iter().map(|one| one.figures.gini)).map(overall_p).transpose()?;
        Ok((self.judge(&measured, &nulls, &accuracies, p, unusable), directions.collect()))
    }

    fn judge(
        &self,
        measured: &[Measured<'_>],
        nulls: &[&[Figures]],
        accuracies: &[Option<f64>],
        overall_p: Option<f64>,
        unusable: BTreeMap<String, String>,
    ) -> ConceptFigures {
        let together = overall_p.is_some_and(|p| p <= SIGNIFICANT);
        let p_against =
            |one: &Measured<'_>, null: &[Figures]| monte_carlo_p(one.figures.gini, null.iter().map(|null| null.gini));
        let p = measured.iter().zip(nulls).map(|(one, null)| p_against(one, null)).collect_vec();
        let (corrected, gaussian) =
            (holm(&p), holm(&measured.iter().map(|one| p_against(one, self.gaussian)).collect_vec()));
        let concepts = measured.iter().enumerate().filter_map(|(at, one)| {
            let bare = nulls[at]
                .iter()
                .map(|null| Figures { gini: null.gini, scm: null.scm, curve: Vec::new() })
                .collect_vec();
            let figures = OneConcept {
                figures: one.figures.clone(),
                category: one.concept.category.clone(),
                pairs: one.pairs.len(),
                matched_null: NullFigures::of(&bare)?,
                p: p[at],
                p_corrected: corrected[at],
                // Among many layers, some concept would pass somewhere by chance.
                concept_specific: corrected[at] <= SIGNIFICANT && (together || self.layers == 1),
                p_gaussian: (!self.gaussian.is_empty()).then_some(gaussian[at]),
                accuracy: accuracies[at],
            };
            Some((one.concept.name.clone(), figures))
        });
        let overall = Figures::mean(measured.iter().map(|one| &one.figures));
        // Each concept weighs the same in the pooled null, however many draws its own took.
        let fewest = nulls.iter().map(|null| null.len()).min().unwrap_or(0);
        let by_category =
            measured.iter().filter_map(|one| Some((one.concept.category.clone()?, &one.figures))).into_group_map();
        let by_category: BTreeMap<_, _> = by_category.into_iter().collect();
        let distinct = nulls.iter().unique_by(|null| null.as_ptr()).count();
        ConceptFigures {
            gini: overall.as_ref().map(|overall| overall.gini),
            scm: overall.as_ref().map(|overall| overall.scm),
            curve: overall.map(|overall| overall.curve).unwrap_or_default(),
            matched_null: NullFigures::of(nulls.iter().flat_map(|null| &null[..fewest]))
                .map(|null| NullFigures { draws: distinct * fewest, ..null }),
            concept_specific: together,
            p: overall_p,
            concepts: concepts.collect(),
            unusable,
            categories: by_category
                .iter()
                .filter_map(|(name, all)| Some((name.clone(), Figures::mean(all.iter().copied())?)))
                .collect(),
            category_tests: category_tests(&by_category),
            accuracy: mean(accuracies.iter().flatten().copied()),
            vocabulary_null: None,
        }
    }
}

pub fn unit(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    vector.iter().map(|&x| (f64::from(x) / length) as f32).collect()
}

fn category_tests(by_category: &BTreeMap<String, Vec<&Figures>>) -> Vec<CategoryTest> {
    let ginis = |all: &[&Figures]| all.iter().map(|figures| figures.gini).collect_vec();
    let pairs = by_category.iter().filter(|(_, all)| all.len() > 1).array_combinations();
    let (names, p): (Vec<_>, Vec<_>) = pairs
        .filter_map(|[(a, ours), (b, theirs)]| {
            Some(([a.clone(), b.clone()], mann_whitney(&ginis(ours), &ginis(theirs))?))
        })
        .unzip();
    itertools::izip!(names, &p, holm(&p))
        .map(|(categories, &p, p_corrected)| CategoryTest { categories, p, p_corrected })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{
        algebra::{gaussian, generator},
        spectral::extraction::{MeanDifference, Probe},
    };

    const WIDTH: usize = 40;

    /// Twelve concepts of 30 pairs whose states are noise, the first `planted` of them shifted along the last eigenvector.
    /// Each run of `copies` concepts has the same words.
    fn verdicts(planted: usize, copies: usize, seed: u64) -> [ConceptFigures; 2] {
        let word =
            |concept: usize, pair: usize, side: usize| format!("{:04}", (concept / copies * 30 + pair) * 2 + side);
        let concept = |c| Concept {
            name: format!("{c:02}"),
            category: None,
            pairs: (0..30).map(|pair| [0, 1].map(|side| word(c, pair, side))).collect(),
        };
        let set = ConceptSet { concepts: (0..12).map(concept).collect() };
        let mut states = Rows::from_f64(gaussian(720, WIDTH, &mut generator(seed, "test")).as_ref());
        (0..planted * 30).for_each(|pair| states.row_mut(2 * pair + 1)[WIDTH - 1] += 3.0);
        let identity = Rows::from_f64(faer::Mat::identity(WIDTH, WIDTH).as_ref());
        let spectrum = Spectrum::new(1000, (1..=WIDTH).map(|rank| 1.0 / rank as f64).collect(), identity);
        let bench = Bench { spectrum: &spectrum, lexicon: &Lexicon::new(&set), gaussian: &[], layers: 1, seed };
        let silent = Progress::silent();
        [
            bench.measure(&MeanDifference(&states), &silent).unwrap().0,
            bench.measure(&Probe { states: &states, c: 0.01 }, &silent).unwrap().0,
        ]
    }

    #[test]
    fn a_planted_low_variance_concept_is_concept_specific_and_its_neighbours_are_not() {
        for figures in verdicts(1, 1, 1) {
            let specific = figures
                .concepts
                .iter()
                .filter(|(_, concept)| concept.concept_specific)
                .map(|(name, _)| name)
                .collect_vec();
            assert_eq!(specific, ["00"]);
            assert!(figures.concepts["00"].figures.gini < figures.concepts["00"].matched_null.gini_range[0]);
        }
    }

    #[test]
    fn pure_noise_has_a_negative_gini_but_is_called_specific_no_more_than_chance_allows() {
        let reports = (0..20).flat_map(|seed| verdicts(0, [1, 6][seed as usize % 2], seed)).collect_vec();
        assert!(reports.iter().all(|figures| figures.gini.unwrap() < -0.15));
        // At 5% each, more than 6 false alarms in 40 reports would happen less than once in 200 times.
        assert!(reports.iter().filter(|figures| figures.concept_specific).count() <= 6);
        assert!(
            reports.iter().filter(|figures| figures.concepts.values().any(|concept| concept.concept_specific)).count()
                <= 6
        );
    }
}
