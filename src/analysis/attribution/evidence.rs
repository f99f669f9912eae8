//! What the looks at one reference found, and the verdict that it carries.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Verdict,
    calibration::{Calibration, Tally},
    neuron_match::{ABOVE_CHANCE, DERIVED, Found, PairCount, SAMPLED_NEURONS, beyond_control},
    search::{A_PART, Grid},
};
use crate::analysis::statistics::mean;

/// With fewer shared words, finding nothing proves nothing.
const WORDS_TO_CLEAR: usize = 128;

/// Unrelated models have far fewer neurons that are this close by input alone, unless they are narrow.
const CLOSE_BY_INPUT: usize = 32;

/// No verdict is `derived` that chance would give more often than this, in a search of this size.
const HIGHEST_RATE: f64 = 1e-3;

/// A way to look for a reference's neurons in the suspect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Look {
    /// By their responses to each model's own embedding of some words.
    #[default]
    Embedding,
    /// By the same responses, for neurons that were split, hidden among decoys or dealt out over several layers.
    Pieces,
    /// With the suspect's embedding for both models, which finds blocks put under another embedding.
    Graft,
    /// With the rows of each model's output head.
    Head,
    /// With the states that reach each layer as the models read one text.
    Live,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NeuronMatch {
    /// The look that these figures come from: the first that shows the most.
    #[serde(default)]
    pub look: Look,
    /// The mean of `layer_counts`, over 64.
    pub score: f64,
    /// The largest count of any layer pair, or for `pieces` of any reference layer. It decides the verdict.
    pub best_pair: usize,
    /// For each suspect layer, the reference layer that it came from.
    pub layer_map: Vec<Option<usize>>,
    /// For each suspect layer, the count of its best reference layer, out of 64.
    pub layer_counts: Vec<usize>,
    /// For each suspect layer, its count against each reference layer. Null where a screen found
    /// nothing to follow up, or the layer of the same number was so clear a match that no other was tried.
    pub pair_counts: Vec<Vec<Option<usize>>>,
    /// The mean correlation of matched neurons in the mapped layers, without the few far below the median.
    pub likeness: Option<f64>,
    /// The words drawn.
    pub words: Vec<String>,
    /// The neurons drawn, for each reference layer.
    pub neurons: Vec<Vec<u32>>,
}

/// One look's counts, in brief.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LookCounts {
    pub look: Look,
    pub best: usize,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SkippedLook {
    pub look: Look,
    pub reason: String,
}

pub struct Evidence {
    /// The first is the `embedding` look.
    looks: Vec<(NeuronMatch, Tally)>,
    pub skipped: Vec<SkippedLook>,
    close_by_input: usize,
    /// Whether a control found so many partners that real ones could not have shown.
    blurred: bool,
    /// For each suspect layer, its distinct usable neurons, counted up to 64.
    usable: Vec<usize>,
    words: Vec<String>,
    neurons: Vec<Vec<u32>>,
    /// Whether one of the models is so narrow that chance matches are commoner.
    pub narrow: bool,
}

/// `least` is the count from which a suspect layer is mapped to that reference layer.
fn summarise(
    look: Look,
    grid: &Grid,
    found: impl Fn(&PairCount) -> Found,
    least: impl Fn(usize) -> usize,
) -> NeuronMatch {
    let best = grid.iter().enumerate().map(|(layer, row)| {
        let counted = row.iter().enumerate().filter_map(|(source, pair)| Some((source, found(pair.as_ref()?))));
        // A reference that repeats a layer ties with itself; the nearest depth is then the likeliest source.
        counted.max_by(|(i, a), (j, b)| {
            a.count
                .cmp(&b.count)
                .then(a.likeness.total_cmp(&b.likeness))
                .then(j.abs_diff(layer).cmp(&i.abs_diff(layer)))
        })
    });
    let best = best.collect_vec();
    let layer_counts = best.iter().map(|best| best.map_or(0, |(_, pair)| pair.count)).collect_vec();
    let mapped = best.iter().map(|best| best.filter(|(source, pair)| pair.count >= least(*source))).collect_vec();
    NeuronMatch {
        look,
        score: layer_counts.iter().sum::<usize>() as f64 / (SAMPLED_NEURONS * layer_counts.len()) as f64,
        best_pair: layer_counts.iter().copied().max().unwrap_or(0),
        layer_map: mapped.iter().map(|best| best.map(|(source, _)| source)).collect(),
        layer_counts,
        pair_counts: grid
            .iter()
            .map(|row| row.iter().map(|pair| Some(found(pair.as_ref()?).count)).collect())
            .collect(),
        likeness: mean(mapped.iter().flatten().map(|(_, pair)| pair.likeness)),
        words: Vec::new(),
        neurons: Vec::new(),
    }
}

/// Whether most layers that have any neurons have enough. Empty layers hold nothing to inherit.
fn enough_neurons(by_layer: impl Iterator<Item = usize> + Clone) -> bool {
    let full = by_layer.clone().filter(|&count| count >= SAMPLED_NEURONS).count();
    full > 0 && 2 * full >= by_layer.filter(|&count| count > 1).count()
}

impl Evidence {
    /// From the search by embedding, which gives the `pieces` look too.
    pub fn new(grid: &Grid, usable: Vec<usize>, words: Vec<String>, neurons: Vec<Vec<u32>>, narrow: bool) -> Self {
        let close_by_input = grid.iter().flatten().flatten().map(|pair| pair.by_input).max().unwrap_or(0);
        let anywhere = |source: usize, neurons: fn(PairCount) -> u64| {
            grid.iter().filter_map(|row| row[source]).fold(0, |bits, pair| bits | neurons(pair)).count_ones() as usize
        };
        let anywhere = (0..neurons.len()).map(|source| {
            beyond_control(anywhere(source, |pair| pair.whole_neurons), anywhere(source, |pair| pair.control_neurons))
        });
        let (anywhere, blurred) =
            (anywhere.collect_vec(), grid.iter().flatten().flatten().any(|pair| pair.control >= DERIVED / 2));
        let least = |source: usize| if anywhere[source] >= DERIVED { A_PART } else { ABOVE_CHANCE };
        let mut pieces = summarise(Look::Pieces, grid, |pair| pair.whole, least);
        pieces.best_pair = anywhere.iter().copied().max().unwrap_or(0);
        let tally = Tally::of(
            anywhere.iter().enumerate().map(|(source, &count)| (source == 0 || source + 1 == anywhere.len(), count)),
        );
        let mut evidence =
            Self { looks: Vec::new(), skipped: Vec::new(), close_by_input, blurred, usable, words, neurons, narrow };
        evidence.add(Look::Embedding, grid);
        evidence.looks.push((pieces, tally));
        evidence
    }

    pub fn add(&mut self, look: Look, grid: &Grid) {
        let counts = grid.iter().enumerate().flat_map(|(layer, row)| {
            row.iter().enumerate().map(move |(source, pair)| {
                let at_an_end = (layer, source) == (0, 0) || (layer + 1, source + 1) == (grid.len(), row.len());
                (at_an_end, pair.map_or(0, |pair| pair.agreeing.count))
            })
        });
        self.looks.push((summarise(look, grid, |pair| pair.agreeing, |_| ABOVE_CHANCE), Tally::of(counts)));
    }

    pub fn skip(&mut self, look: Look, reason: impl ToString) {
        self.skipped.push(SkippedLook { look, reason: reason.to_string() });
    }

    pub fn best_count(&self) -> usize {
        self.looks.iter().map(|(found, _)| found.best_pair).max().unwrap_or(0)
    }

    /// Whether another look could still show much more.
    pub fn is_open(&self) -> bool {
        !self.looks.iter().any(|(found, _)| found.best_pair >= 2 * DERIVED && found.likeness >= Some(0.8))
    }

    pub fn looks(&self) -> Vec<LookCounts> {
        self.looks
            .iter()
            .map(|(found, tally)| LookCounts { look: found.look, best: found.best_pair, tally: tally.clone() })
            .collect()
    }

    /// A later look replaces an earlier one only by reaching a higher verdict, or clearly more of the suspect.
    pub fn neuron_match(&self) -> NeuronMatch {
        let grade = |found: &NeuronMatch| [ABOVE_CHANCE, DERIVED].map(|least| found.best_pair >= least);
        let shows_more = |new: &NeuronMatch, old: &NeuronMatch| {
            grade(new) > grade(old) || (new.best_pair >= DERIVED && new.score > 1.15 * old.score)
        };
        let all = self.looks.iter().map(|(found, _)| found);
        let best = all.fold(&self.looks[0].0, |old, new| if shows_more(new, old) { new } else { old });
        NeuronMatch { words: self.words.clone(), neurons: self.neurons.clone(), ..best.clone() }
    }

    /// The verdict, and why it is inconclusive if it is.
    pub fn weigh(&self, calibration: &Calibration) -> (Verdict, Option<String>) {
        let (best, look) = (self.best_count(), self.neuron_match().look);
        let (rate, found) =
            (calibration.rate(best), format!("the {look} look finds {best} of a layer's {SAMPLED_NEURONS} neurons"));
        let doubt = if best >= DERIVED && rate <= HIGHEST_RATE {
            return (Verdict::Derived, None);
        } else if best >= DERIVED {
            format!("{found}, but in a search of this size chance would do as well at a rate of {rate:.1e}")
        } else if best >= ABOVE_CHANCE {
            format!("{found}: more than unrelated models share, but short of {DERIVED}")
        } else if self.blurred {
            "the responses fill too few dimensions to tell neurons apart".into()
        } else if self.close_by_input >= CLOSE_BY_INPUT && !self.narrow {
            format!(
                "{} of a layer's {SAMPLED_NEURONS} neurons have a partner that reads the same, but none writes the same",
                self.close_by_input
            )
        } else if self.words.len() < WORDS_TO_CLEAR {
            format!(
                "the tokenizers share only {} of the drawn words, and ruling out descent takes {WORDS_TO_CLEAR}",
                self.words.len()
            )
        } else if !enough_neurons(self.neurons.iter().map(Vec::len)) {
            format!("too few of the reference's layers have {SAMPLED_NEURONS} usable neurons")
        } else if !enough_neurons(self.usable.iter().copied()) {
            format!("too few of the suspect's layers have {SAMPLED_NEURONS} usable neurons")
        } else {
            return (Verdict::NoMatch, None);
        };
        (Verdict::Inconclusive, Some(doubt))
    }
}
