//! The request for a spectral report: its options, their defaults and their limits.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{Reported, Request, check_texts};
use crate::{
    analysis::spectral::{
        SpectralReport,
        injection::{AlphaScale, InjectionSettings},
        pos_probing::{FoldBy, PosSettings},
        script_tokens,
        word_states::Context,
    },
    datasets::{ConceptSet, Corpus, Treebank},
    domain::{Artifact, JobKind, Label, ModelName, Progress, Result, ensure, fail},
    library::Session,
};

const MAX_LIST: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = SpectralAnalysis)]
pub enum Analysis {
    Spectrum,
    RandomDirections,
    DifferenceOfMeans,
    Probes,
    Unembedding,
    Sae,
    SplitInjection,
    PosProbing,
    Transport,
    ByLayer,
}

impl Analysis {
    pub const DEFAULT: [Self; 5] =
        [Self::Spectrum, Self::RandomDirections, Self::DifferenceOfMeans, Self::Probes, Self::Unembedding];
    pub const OF_CONCEPTS: [Self; 6] =
        [Self::DifferenceOfMeans, Self::Probes, Self::Unembedding, Self::Sae, Self::SplitInjection, Self::ByLayer];
}

/// A stored corpus's id or name, or the texts themselves.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Passages {
    Corpus(String),
    Texts(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SpectralRequest {
    pub model: ModelName,
    /// By default the first five, and any other whose input is given.
    pub analyses: Option<Vec<Analysis>>,
    /// A stored set's id or name. By default the built-in one.
    pub concept_set: Option<String>,
    /// Take the covariance over this corpus's distinct tokens,
    pub corpus: Option<String>,
    /// or over the tokens of this Unicode script. By default over all.
    pub script: Option<String>,
    /// Whether the covariance is centred.
    #[serde(default)]
    pub centre: bool,
    #[serde(default)]
    pub context: Context,
    /// What injections are scored on. By default the ten built-in ones.
    pub passages: Option<Passages>,
    /// Of injections. By default 0.1 and 0.3 if relative, and 1, 5 and 10 if absolute.
    pub alphas: Option<Vec<f64>>,
    #[serde(default)]
    pub alpha_scale: AlphaScale,
    /// Of injections. By default those at 50%, 62%, 75% and 87% of the depth.
    pub layers: Option<Vec<usize>>,
    pub treebank: Option<String>,
    /// The inverse penalty of both kinds of probe. By default 1.
    pub c: Option<f64>,
    /// Of part-of-speech probes. By default 5.
    pub folds: Option<usize>,
    #[serde(default)]
    pub fold_by: FoldBy,
    /// A stored autoencoder's id or name, `hf:OWNER/NAME/FOLDER[@REVISION]` or `file:FOLDER`.
    pub sae: Option<String>,
    /// The block whose output the autoencoder reads. By default what its files or their folder say.
    pub sae_layer: Option<usize>,
    /// By default 1 and 5.
    pub top_ks: Option<Vec<usize>>,
    /// A corpus of paired contexts, for transport. By default `corpus`.
    pub paired_contexts: Option<String>,
    /// Use only each word's first contexts. By default all.
    pub contexts_per_word: Option<usize>,
    /// Of every random draw.
    #[serde(default)]
    pub seed: u64,
    pub label: Option<Label>,
}

impl SpectralRequest {
    /// The default report.
    pub fn of(model: ModelName) -> Self {
        Self {
            model,
            analyses: None,
            concept_set: None,
            corpus: None,
            script: None,
            centre: false,
            context: Context::default(),
            passages: None,
            alphas: None,
            alpha_scale: AlphaScale::default(),
            layers: None,
            treebank: None,
            c: None,
            folds: None,
            fold_by: FoldBy::default(),
            sae: None,
            sae_layer: None,
            top_ks: None,
            paired_contexts: None,
            contexts_per_word: None,
            seed: 0,
            label: None,
        }
    }

    fn analyses(&self) -> Vec<Analysis> {
        let implied = [
            (self.sae.is_some(), Analysis::Sae),
            (self.passages.is_some() || self.alphas.is_some(), Analysis::SplitInjection),
            (self.treebank.is_some(), Analysis::PosProbing),
            (self.paired_contexts.is_some(), Analysis::Transport),
        ];
        let implied = implied.into_iter().filter_map(|(given, analysis)| given.then_some(analysis));
        self.analyses.clone().unwrap_or_else(|| Analysis::DEFAULT.into_iter().chain(implied).collect())
    }

    pub(super) fn wants(&self, analysis: Analysis) -> bool {
        self.analyses().contains(&analysis)
    }

    pub(super) fn wants_any(&self, analyses: &[Analysis]) -> bool {
        analyses.iter().any(|&analysis| self.wants(analysis))
    }

    pub(super) fn injection(&self) -> InjectionSettings {
        let usual = || if self.alpha_scale == AlphaScale::Relative { vec![0.1, 0.3] } else { vec![1.0, 5.0, 10.0] };
        let alphas =
            self.alphas.clone().unwrap_or_else(usual).into_iter().unique_by(|alpha| (alpha + 0.0).to_bits()).collect();
        InjectionSettings { layers: self.layers.clone(), alphas, alpha_scale: self.alpha_scale }
    }

    pub(super) fn probing(&self) -> PosSettings {
        PosSettings { c: self.c.unwrap_or(1.0), folds: self.folds.unwrap_or(5), fold_by: self.fold_by }
    }

    pub(super) fn top_ks(&self) -> Vec<usize> {
        self.top_ks.as_deref().unwrap_or(&[1, 5]).iter().copied().unique().collect()
    }

    pub(super) fn passages(&self, session: &Session) -> Result<Corpus> {
        match &self.passages {
            Some(Passages::Texts(texts)) => {
                check_texts(texts).map(|()| Corpus { texts: texts.clone(), pairs: Vec::new() })
            }
            Some(Passages::Corpus(name)) => session.dataset(Some(name)),
            None => session.dataset(None),
        }
    }

    pub(super) fn paired_contexts(&self, session: &Session) -> Result<Corpus> {
        let corpus = self
            .paired_contexts
            .as_deref()
            .or(self.corpus.as_deref())
            .map(|name| session.dataset::<Corpus>(Some(name)))
            .transpose()?;
        let Some(corpus) = corpus.filter(|corpus| !corpus.pairs.is_empty()) else {
            fail!(
                InvalidRequest,
                "transport needs `paired_contexts`: a corpus whose records have word0, word1, contexts0 and contexts1"
            )
        };
        Ok(corpus)
    }

    pub(super) fn sae_name(&self) -> Result<&str> {
        let Some(name) = &self.sae else {
            fail!(InvalidRequest, "the analysis `sae` needs the field `sae`, which names an autoencoder")
        };
        Ok(name)
    }

    pub(super) fn settings(&self) -> Value {
        json!({
            "analyses": self.analyses(), "corpus": self.corpus, "script": self.script, "centre": self.centre, "context": self.context,
            "injection": self.injection(), "probing": self.probing(), "top_ks": self.top_ks(), "sae_layer": self.sae_layer,
            "contexts_per_word": self.contexts_per_word, "seed": self.seed,
        })
    }

    fn check_options(&self) -> Result<()> {
        let (injection, probing, top_ks) = (self.injection(), self.probing(), self.top_ks());
        for (name, length) in [
            ("alphas", injection.alphas.len()),
            ("layers", self.layers.as_ref().map_or(1, Vec::len)),
            ("top_ks", top_ks.len()),
        ] {
            ensure!((1..=MAX_LIST).contains(&length), InvalidRequest, "{name} takes 1 to {MAX_LIST} values");
        }
        ensure!(!self.analyses().is_empty(), InvalidRequest, "analyses is empty; leave it out for the default");
        ensure!(
            self.corpus.is_none() || self.script.is_none(),
            InvalidRequest,
            "the covariance is over a corpus or a script, not both"
        );
        ensure!(
            injection.alphas.iter().all(|alpha| alpha.abs() <= 1e6),
            InvalidRequest,
            "every alpha must lie between -1e6 and 1e6"
        );
        ensure!((1e-9..=1e4).contains(&probing.c), InvalidRequest, "c must lie between 1e-9 and 1e4");
        ensure!((2..=20).contains(&probing.folds), InvalidRequest, "folds must lie between 2 and 20");
        ensure!(
            top_ks.iter().all(|k| (1..=1000).contains(k)),
            InvalidRequest,
            "every top k must lie between 1 and 1000"
        );
        ensure!(self.contexts_per_word != Some(0), InvalidRequest, "contexts_per_word must be at least 1");
        self.script.as_deref().map(script_tokens).transpose().map(drop)
    }
}

impl Request for SpectralRequest {
    const KIND: JobKind = JobKind::Spectral;
    type Output = Reported<SpectralReport>;

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn admit(&mut self, session: &Session) -> Result<()> {
        self.check_options()?;
        session.dataset::<ConceptSet>(self.concept_set.as_deref())?;
        session.dataset::<Corpus>(self.corpus.as_deref())?;
        for analysis in self.analyses() {
            match analysis {
                Analysis::Sae => session.admit_sae(self.sae_name()?)?,
                Analysis::SplitInjection => drop(self.passages(session)?),
                Analysis::PosProbing => drop(session.dataset::<Treebank>(self.treebank.as_deref())?),
                Analysis::Transport => drop(self.paired_contexts(session)?),
                _ => {}
            }
        }
        session.admit(&self.model)
    }

    fn models(&self) -> Vec<&ModelName> {
        vec![&self.model]
    }

    /// An autoencoder in a folder or on the Hub may have changed.
    fn is_repeatable(&self) -> bool {
        self.sae.as_ref().is_none_or(|name| !name.contains(':'))
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let (subject, directions) = self.report(session, progress)?;
        Ok((Reported::new(subject.report, session, self.settings()), directions.into_iter().collect()))
    }
}
