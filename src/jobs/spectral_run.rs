//! Runs a spectral report's analyses in turn, sharing what they have in common.

use itertools::Itertools;

use super::spectral::{Analysis, SpectralRequest};
use crate::{
    analysis::{
        bundle::BundleWriter,
        spectral::{
            LayerFigures, Lexicon, NullFigures, SpectralReport, Spectrum,
            cross_model::Subject,
            extraction::{Bench, Directions, Gauge, HeadRows, MeanDifference, Probe},
            injection::Injector,
            pos_probing, sae_features, script_tokens, text_tokens,
            transport::{Anchors, Transport, transport},
        },
    },
    datasets::{ConceptSet, Corpus, Sae},
    domain::{Artifact, Progress, Result, Rows, ensure, fail},
    engine::Site,
    library::{Opened, Session},
};

/// One model's report while it is made.
struct Run<'a> {
    request: &'a SpectralRequest,
    session: &'a Session,
    opened: &'a Opened,
    spectrum: &'a Spectrum,
    report: SpectralReport,
    directions: BundleWriter,
}

impl SpectralRequest {
    /// The report, and the file of its concept directions if it has any.
    pub(super) fn report(&self, session: &Session, progress: &Progress) -> Result<(Subject, Option<Artifact>)> {
        // Rough costs, for the progress bar only.
        let of_concepts = self.wants_any(&Analysis::OF_CONCEPTS);
        let costs = [
            (true, 1.0),
            (of_concepts, if self.wants(Analysis::SplitInjection) { 200.0 } else { 5.0 }),
            (self.wants(Analysis::PosProbing), 20.0),
            (self.wants(Analysis::Transport), 200.0),
        ];
        let costs = costs.map(|(wanted, cost)| if wanted { cost } else { 0.0 });
        let reached = |stage: usize| costs[..stage].iter().sum::<f64>() / costs.iter().sum::<f64>();
        let stage = |stage: usize| progress.span(reached(stage), reached(stage + 1));

        let opened = session.model(&self.model)?;
        let tokens = match (&self.corpus, &self.script) {
            (Some(name), _) => Some(text_tokens(
                opened.checkpoint.tokenizer()?,
                &session.dataset::<Corpus>(Some(name))?.texts(),
                progress,
            )?),
            (None, Some(script)) => Some(script_tokens(script)?(opened.checkpoint.tokenizer()?)),
            (None, None) => None,
        };
        let spectrum = session.spectrum(&opened, tokens.as_deref(), self.centre, &stage(0))?;
        let report = SpectralReport::new(spectrum.summary());
        let mut run = Run {
            request: self,
            session,
            opened: &opened,
            spectrum: &spectrum,
            report,
            directions: BundleWriter::default(),
        };
        if of_concepts || self.wants(Analysis::RandomDirections) {
            let gaussian = Gauge::new(&spectrum, true).random_directions(self.seed);
            run.report.random_directions = NullFigures::of(&gaussian);
            if of_concepts {
                let set: ConceptSet = session.dataset(self.concept_set.as_deref())?;
                run.concepts(
                    &Bench {
                        spectrum: &spectrum,
                        lexicon: &Lexicon::new(&set),
                        gaussian: &gaussian,
                        layers: 1,
                        seed: self.seed,
                    },
                    &stage(1),
                )?;
            }
        }
        if self.wants(Analysis::PosProbing) {
            let (model, treebank) = (session.engine(&opened)?, session.dataset(self.treebank.as_deref())?);
            run.report.pos_probing = Some(pos_probing::probe(
                &model,
                &spectrum,
                &treebank,
                self.context,
                self.probing(),
                self.seed,
                &stage(2),
            )?);
        }
        if self.wants(Analysis::Transport) {
            run.report.transport = Some(run.transport(&stage(3))?);
        }
        opened.checkpoint.files().check_unchanged()?;
        let Run { report, directions, .. } = run;
        let directions = (!directions.is_empty())
            .then(|| directions.finish(&serde_json::json!({"version": 1, "model": opened.digest})))
            .transpose()?;
        let subject = Subject { model: self.model.clone(), outline: opened.checkpoint.outline(), report };
        Ok((subject, directions.map(|bytes| Artifact { name: "directions.safetensors".into(), bytes })))
    }
}

impl Run<'_> {
    fn keep(&mut self, analysis: &str, directions: Directions) {
        directions.into_iter().for_each(|(concept, direction)| {
            self.directions.vector(format!("{analysis}/{concept}"), direction.values())
        });
    }

    fn concepts(&mut self, bench: &Bench<'_>, progress: &Progress) -> Result<()> {
        let request = self.request;
        let before_injection = if request.wants(Analysis::SplitInjection) { 0.025 } else { 1.0 };
        let (injecting, progress) =
            (progress.span(before_injection, 1.0).named("injecting bands"), progress.span(0.0, before_injection));
        if request.wants(Analysis::Sae) {
            self.sae(bench, &progress.span(0.0, 0.1))?;
        }
        if request.wants(Analysis::Unembedding) {
            let checkpoint = &self.opened.checkpoint;
            let rows = HeadRows::read(checkpoint, bench.lexicon, self.spectrum)?;
            let (mut figures, directions) =
                bench.measure(&rows, &progress.span(0.1, 0.15).named("contrasting the output head's rows"))?;
            figures.vocabulary_null = HeadRows::vocabulary_null(checkpoint, self.spectrum, request.seed)?;
            self.report.unembedding = Some(figures);
            self.keep("unembedding", directions);
        }
        if !request.wants_any(&[
            Analysis::DifferenceOfMeans,
            Analysis::Probes,
            Analysis::SplitInjection,
            Analysis::ByLayer,
        ]) {
            return Ok(());
        }
        let depth = self.opened.checkpoint.spec.layers;
        let layers = if request.wants(Analysis::ByLayer) { 0 } else { depth - 1 }..depth;
        let by_layer =
            self.word_states(bench.lexicon, &layers.map(Site::Block).collect_vec(), false, &progress.span(0.15, 0.7))?;
        let states = self.spectrum.coordinates(&by_layer[by_layer.len() - 1]);
        if request.wants(Analysis::DifferenceOfMeans) {
            let (figures, directions) =
                bench.measure(&MeanDifference(&states), &progress.span(0.7, 0.75).named("drawing matched nulls"))?;
            self.report.difference_of_means = Some(figures);
            self.keep("difference_of_means", directions);
        }
        if request.wants(Analysis::Probes) {
            let (figures, directions) = bench.measure(
                &Probe { states: &states, c: request.probing().c },
                &progress.span(0.75, 0.9).named("fitting probes"),
            )?;
            self.report.probes = Some(figures);
            self.keep("probes", directions);
        }
        if request.wants(Analysis::ByLayer) {
            let (bench, progress) = (
                Bench { gaussian: &[], layers: depth, ..*bench },
                progress.span(0.9, 1.0).named("measuring each layer"),
            );
            let measure = |(layer, states): (usize, &Rows)| {
                let (figures, _) =
                    bench.measure(&MeanDifference(&self.spectrum.coordinates(states)), &progress.part(layer, depth))?;
                Ok(LayerFigures { layer, figures })
            };
            self.report.by_layer = Some(by_layer.iter().enumerate().map(measure).collect::<Result<_>>()?);
        }
        if request.wants(Analysis::SplitInjection) {
            let (model, passages) = (self.session.engine(self.opened)?, request.passages(self.session)?);
            let injector =
                Injector { model: &model, spectrum: self.spectrum, settings: &request.injection(), seed: request.seed };
            self.report.split_injection = Some(injector.run(bench.lexicon, &states, &passages.texts(), &injecting)?);
        }
        Ok(())
    }

    /// For each site, a row a word: the mean of its tokens after the final norm, or with `raw_last` its last token as it is.
    fn word_states(
        &self,
        lexicon: &Lexicon<'_>,
        sites: &[Site],
        raw_last: bool,
        progress: &Progress,
    ) -> Result<Vec<Rows>> {
        let (model, count) = (self.session.engine(self.opened)?, lexicon.words.len());
        self.session.check_room(count * sites.len(), self.spectrum.width())?;
        let words = self.request.context.words(&model, lexicon, raw_last)?;
        model.pool(
            &words,
            sites,
            !raw_last,
            &progress.named(format!("running {count} words through {}", self.opened.name)),
        )
    }

    fn sae(&mut self, bench: &Bench<'_>, progress: &Progress) -> Result<()> {
        let (sae, spec, top_ks): (Sae, _, _) = (
            self.session.sae(self.request.sae_name()?, &progress.span(0.0, 0.3))?,
            &self.opened.checkpoint.spec,
            self.request.top_ks(),
        );
        let Some(depth) = self.request.sae_layer.map(|layer| layer.saturating_add(1)).or(sae.depth) else {
            fail!(InvalidRequest, "the autoencoder's files do not say which layer it reads; give sae_layer")
        };
        ensure!(
            depth <= spec.layers,
            InvalidRequest,
            "the autoencoder reads layer {}, and the model has layers 0 to {}",
            depth - 1,
            spec.layers - 1
        );
        ensure!(
            sae.encoder.width() == spec.width,
            BadDataset,
            "the autoencoder is for width {}, and the model has width {}",
            sae.encoder.width(),
            spec.width
        );
        let states =
            self.word_states(bench.lexicon, &[Site::at_depth(depth)], true, &progress.span(0.3, 0.8))?.remove(0);
        let (figures, directions) = sae_features::measure(
            &sae,
            depth,
            &states,
            &top_ks,
            bench,
            &progress.span(0.8, 1.0).named("ranking features"),
        )?;
        self.report.sae = Some(figures);
        top_ks.iter().zip(directions).for_each(|(k, directions)| self.keep(&format!("sae_top_{k}"), directions));
        Ok(())
    }

    /// Each language's Σ is over the tokens of its own contexts.
    fn transport(&self, progress: &Progress) -> Result<Transport> {
        let (request, corpus, model) =
            (self.request, self.request.paired_contexts(self.session)?, self.session.engine(self.opened)?);
        let [source, target] = [false, true].map(|second| {
            let texts = corpus.pairs.iter().flat_map(|pair| pair.side(second).1).map(String::as_str).collect_vec();
            let tokens = text_tokens(self.opened.checkpoint.tokenizer()?, &texts, progress)?;
            self.session.spectrum(self.opened, Some(&tokens), request.centre, &progress.span(0.0, 0.01))
        });
        let anchors = Anchors::read(
            &model,
            &corpus.pairs,
            request.contexts_per_word,
            request.context,
            &progress.span(0.01, 0.9).named("running the contexts"),
        )?;
        transport(anchors, [&source?, &target?], request.seed, &progress.span(0.9, 1.0).named("aligning the languages"))
    }
}
