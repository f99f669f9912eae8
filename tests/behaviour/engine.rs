//! The decoder, against transformers and against itself.

use std::sync::Arc;

use forebear::{
    analysis::invariant::{Component, Subspace},
    checkpoint::{Checkpoint, folder::Roots},
    datasets::{Dataset, Group, ProbeSet},
    domain::{Progress, Rows},
    engine::{Batch, Compute, Model, Pass, Site, States},
};

use crate::support::{expected, fixture, items, numbers};

const FIXTURES: [&str; 2] = ["llama", "gpt2"];

fn model(name: &str, compute: Compute, resident: bool) -> Model {
    let files = Roots::new(&[fixture("")]).unwrap().open(name.as_ref()).unwrap();
    Model::new(Arc::new(Checkpoint::open(files).unwrap()), compute, resident).unwrap()
}

/// The logits of a prompt's last token, with `shift` added to it after a layer.
fn logits(model: &Model, prompt: &str, patch: Option<(usize, &Rows)>) -> Vec<f32> {
    let mut batch = Batch::default();
    let mut row = *batch.add(&model.encode(prompt).unwrap()).last().unwrap();
    let (mut pass, mut logits) = (Pass::start(model, &batch).unwrap(), Vec::new());
    for layer in 0..model.spec().layers {
        pass.advance(&Progress::silent()).unwrap();
        if let Some((_, shift)) = patch.filter(|(at, _)| *at == layer) {
            row = pass.branch(&[&[row]], shift).unwrap();
        }
    }
    model.logits(pass.read_normed(&[row]).unwrap(), &mut logits).unwrap();
    logits
}

#[track_caller]
fn assert_within(ours: &[f32], expected: impl IntoIterator<Item = impl Into<f64>>, tolerance: f64) {
    for (ours, expected) in ours.iter().zip(expected.into_iter().map(Into::into)) {
        assert!((f64::from(*ours) - expected).abs() <= tolerance, "{ours} is not {expected}");
    }
}

#[test]
fn states_and_logits_agree_with_transformers_on_every_path() {
    for name in FIXTURES {
        let expected = expected(name);
        let prompt = expected["prompt"].as_str().unwrap();
        for model in [
            model(name, Compute::cpu(), true),
            model(name, Compute::cpu(), false),
            model(name, Compute::portable(), true),
        ] {
            let states = model.capture(&["How do owls hunt?", prompt, "Why?"], 3, &Progress::silent()).unwrap();
            for (layer, expected) in items(&expected["states"]).iter().enumerate() {
                assert_within(states[1].at(Site::Block(layer)), numbers(expected), 1e-4);
            }
            assert_within(&logits(&model, prompt, None), numbers(&expected["logits"]), 1e-4);
        }
    }
}

#[test]
fn batch_size_and_order_do_not_change_states() {
    let set = ProbeSet::builtin().unwrap();
    let prompts: Vec<&str> = set.groups.iter().flat_map(Group::prompts).collect();
    let reversed: Vec<&str> = prompts.iter().rev().copied().collect();
    for name in FIXTURES {
        let together = model(name, Compute::cpu(), true).capture(&prompts, 3, &Progress::silent()).unwrap();
        for batch_bytes in [1, 50_000] {
            let apart = model(name, Compute::cpu().with_batch_bytes(batch_bytes), true)
                .capture(&reversed, 3, &Progress::silent())
                .unwrap();
            for (together, apart) in together.iter().zip(apart.iter().rev()) {
                assert_within(together.at(Site::Block(2)), apart.at(Site::Block(2)).iter().copied(), 5e-5);
            }
        }
    }
}

#[test]
fn both_swaps_together_at_the_last_layer_give_the_donors_logits() {
    let set = ProbeSet::builtin().unwrap();
    let (group, site) = (&set.groups[0], Site::Block(2));
    for name in FIXTURES {
        let (model, prompts, donor) =
            (model(name, Compute::cpu(), true), group.prompts().collect::<Vec<_>>(), &group.validation.changing[7]);
        let captured = model.capture(&prompts, 3, &Progress::silent()).unwrap();
        let states = States {
            by_prompt: prompts.iter().map(|prompt| prompt.to_string()).zip(captured).collect(),
            width: 32,
            layers: 3,
        };
        let subspace = Subspace::of(group, &states, site, 1e-4, 4).unwrap().unwrap();
        let whole = states.shifts(&group.anchor, [donor], site);
        let [invariant, nuisance] =
            [Component::Invariant, Component::Nuisance].map(|component| component.of(&whole, subspace.basis(4)));
        let patched = |shift: faer::Mat<f64>| logits(&model, &group.anchor, Some((2, &Rows::from_f64(shift.as_ref()))));
        assert_within(&patched(&invariant + nuisance), logits(&model, donor, None), 1e-4);
        assert!(
            patched(invariant)
                .iter()
                .zip(logits(&model, donor, None))
                .any(|(ours, donors)| (ours - donors).abs() > 0.1)
        );
    }
}
