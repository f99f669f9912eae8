//! Finds every tensor that a config calls for, checks its shape, and puts it in the decoder's terms.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use strum::IntoEnumIterator;

use super::{
    Located, Place, Rotary, Tensors,
    config::Config,
    family::{Family, Role},
};
use crate::{
    checkpoint::{Affine, Weight, container::Container, packing::Packing},
    domain::{Result, ensure, fail},
};

pub struct Locator<'a> {
    tensors: &'a Tensors<'a>,
    family: &'a Family,
    config: &'a Config,
    layout: &'a [(Vec<Role>, String)],
    /// What stands before the family's names, such as `model.` or `language_model.model.`.
    prefix: &'a str,
    used: HashSet<String>,
}

fn fill(template: &str, layer: usize, expert: usize) -> String {
    template.replace('#', &layer.to_string()).replace('@', &expert.to_string())
}

impl<'a> Locator<'a> {
    pub fn new(tensors: &'a Tensors<'a>, family: &'a Family, config: &'a Config) -> Result<Self> {
        let layout = &if tensors.index.container == Container::Gguf { Family::gguf_names() } else { family }.layout;
        // A vision tower may share some of the names, so the prefix with the most of them wins.
        let landmarks = layout.iter().filter(|(roles, _)| !matches!(roles[0], Role::Head | Role::FinalNorm));
        let landmarks = landmarks.map(|(_, template)| fill(template, 0, 0)).collect_vec();
        let stems = tensors.index.names().filter_map(Packing::stem);
        let prefixes = stems.flat_map(|stem| landmarks.iter().filter_map(move |end| stem.strip_suffix(end.as_str())));
        let counts = prefixes.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')).counts();
        let best = counts.into_iter().max_set_by_key(|(_, count)| *count).into_iter().map(|(prefix, _)| prefix);
        match best.sorted().collect_vec()[..] {
            [prefix] => Ok(Self { tensors, family, config, layout, prefix, used: HashSet::new() }),
            [] => fail!(
                BadCheckpoint,
                "the config says {}, but the weights hold no tensor such as {}.weight",
                family.name,
                landmarks[0]
            ),
            ref several => {
                fail!(BadCheckpoint, "the weights hold several models, under {}", several.iter().take(4).join(" and "))
            }
        }
    }

    pub fn locate(&mut self) -> Result<Located> {
        let (config, mut located) = (self.config, BTreeMap::new());
        if let Some(name) = self.tensors.index.under(self.prefix).find(|name| name.contains(".base_layer.")) {
            fail!(
                UnsupportedFormat,
                "tensor {name} shows a LoRA that was not merged; save the adapter alone, or merge it"
            );
        }
        for role in Role::iter().filter(|role| self.family.has(*role) && !matches!(role, Role::Embedding | Role::Head))
        {
            let layers = if role.is_in_block() { config.num_hidden_layers } else { 1 };
            let experts = if role.is_expert() { config.num_experts } else { 1 };
            for (layer, expert) in
                (0..layers).filter(|&layer| config.shape(role, layer).is_some()).cartesian_product(0..experts)
            {
                let place = Place { layer: role.is_in_block().then_some(layer), role, expert };
                located.insert(place, self.block_tensor(role, layer, expert)?);
            }
        }
        for (role, affine) in self.vocabulary_tensors()? {
            located.insert(Place { layer: None, role, expert: 0 }, affine);
        }
        let layers = config.num_hidden_layers;
        let mut past_the_end =
            self.layout.iter().map(|(_, template)| template).filter(|template| template.contains('#'));
        if let Some(extra) = past_the_end.find_map(|template| self.stored(&fill(template, layers, 0))) {
            fail!(BadCheckpoint, "the config says {layers} layers, but the weights also hold {extra}");
        }
        self.tensors.adapter.iter().try_for_each(|adapter| adapter.check_applied())?;
        Ok(located)
    }

    /// A weight inside the blocks that the family has no use for. The model may be more than its config says.
    pub fn stray_weight(&self) -> Option<String> {
        let blocks = self.layout.iter().filter_map(|(_, template)| Some(template.split_once('#')?.0)).unique();
        let blocks = blocks.map(|start| format!("{}{start}", self.prefix)).collect_vec();
        let mut stems = blocks.iter().flat_map(|start| self.tensors.index.under(start)).filter_map(Packing::stem);
        stems.find(|stem| !self.used.contains(*stem) && !stem.contains("cross")).map(String::from)
    }

    /// The module's full name, if the weights hold it.
    fn stored(&self, local: &str) -> Option<String> {
        Some(format!("{}{local}", self.prefix)).filter(|stem| Packing::main_tensor(self.tensors.index, stem).is_some())
    }

    fn names_of(&self, role: Role) -> impl Iterator<Item = &'a (Vec<Role>, String)> + use<'a> {
        self.layout.iter().filter(move |(roles, _)| roles.contains(&role))
    }

    /// The embedding and the head. A tied pair may be stored as either, or as both, and then each is taken as stored.
    fn vocabulary_tensors(&self) -> Result<Vec<(Role, Affine)>> {
        let [embedding_name, head_name] =
            [Role::Embedding, Role::Head].map(|role| self.names_of(role).next().map_or("", |(_, name)| name));
        let read = |stem: Option<String>| stem.map_or(Ok(None), |stem| self.tensors.affine(&stem, None, false));
        // The head stands beside the body or beside one of its wrappers.
        let wrappers = self.prefix.rmatch_indices('.').map(|(dot, _)| &self.prefix[..=dot]).chain([""]);
        let mut heads =
            wrappers.flat_map(|wrapper| self.names_of(Role::Head).map(move |(_, name)| format!("{wrapper}{name}")));
        let head = read(heads.find(|stem| Packing::main_tensor(self.tensors.index, stem).is_some()))?;
        let embedding = read(self.stored(embedding_name))?;
        let tied = |other: &Option<Affine>| {
            other.clone().filter(|_| self.config.tie_word_embeddings).map(|other| Affine { bias: None, ..other })
        };
        // An adapter changes one of a tied pair and leaves the other, so it needs both.
        let stand_in = tied(&embedding).filter(|_| self.tensors.adapter.is_some());
        let Some(embedding) = embedding.or(tied(&head)) else {
            fail!(BadCheckpoint, "tensor {}{embedding_name}.weight is missing from the weights", self.prefix)
        };
        let mut found = vec![(Role::Embedding, self.tensors.adapted(embedding_name, embedding, false, true)?)];
        if let Some(head) = head.or(stand_in) {
            found.push((Role::Head, self.tensors.adapted(head_name, head, false, false)?));
        }
        for (_, affine) in &found {
            check_shape(affine, (affine.weight.rows(), self.config.hidden_size))?;
        }
        Ok(found)
    }

    /// Of the role's names, the first whose tensor has the right shape.
    fn block_tensor(&mut self, role: Role, layer: usize, expert: usize) -> Result<Affine> {
        let (config, mut misfit) = (self.config, None);
        let shape = |role: &Role| config.shape(*role, layer).unwrap_or_default();
        for (roles, template) in self.names_of(role) {
            let local = fill(template, layer, expert);
            let stem = format!("{}{local}", self.prefix);
            let stacked = (role.is_expert() && !template.contains('@')).then_some(expert);
            let (inputs, outputs) = (shape(&role).1, roles.iter().map(|role| shape(role).0).sum());
            let flipped = config.row_an_input && role.is_in_block() && inputs > 1;
            let Some(mut whole) = self.tensors.affine(&stem, stacked, flipped)? else { continue };
            if outputs == 1 && whole.weight.columns() == 1 {
                whole.weight = whole.weight.transpose();
            }
            let whole = self.tensors.adapted(&local, whole, flipped, role == Role::PositionEmbedding)?;
            if let Err(error) = check_shape(&whole, (outputs, inputs)) {
                misfit.get_or_insert(error);
                continue;
            }
            let whole = if role == Role::Down { self.without_activation_scales(&stem, whole)? } else { whole };
            self.used.insert(stem);
            let before: usize = roles.iter().take_while(|other| **other != role).map(|role| shape(role).0).sum();
            let height = shape(&role).0;
            let part = if config.fused_by_head && roles.len() == 3 {
                let groups = config.key_heads();
                let rows = (0..groups)
                    .flat_map(|group| (0..height / groups).map(move |row| (group * outputs + before) / groups + row));
                let rows = rows.collect_vec();
                whole.map(|weight| weight.pick(rows.clone()))
            } else {
                whole.map(|weight| weight.narrow(before..before + height))
            };
            return Ok(self.in_decoder_terms(role, part));
        }
        let name = self.names_of(role).next().map(|(_, template)| fill(template, layer, expert)).unwrap_or_default();
        misfit.map_or_else(
            || fail!(BadCheckpoint, "tensor {}{name}.weight is missing from the weights", self.prefix),
            Err,
        )
    }

    /// With no gate to fold its scales into, AWQ divides the activation by them and multiplies the next matrix.
    fn without_activation_scales(&self, stem: &str, down: Affine) -> Result<Affine> {
        let name = format!("{}.act.scales", stem.rsplit_once('.').map_or(stem, |(mlp, _)| mlp));
        let Some(scales) = self.tensors.index.get(&name).map(Weight::stored).transpose()? else { return Ok(down) };
        check_shape(&Affine { weight: scales.clone(), bias: None }, (down.weight.columns(), 1))?;
        let scales = scales.vector()?;
        let weight = down.weight.map(move |_, first, block| {
            block
                .col_iter_mut()
                .zip(&scales[first..])
                .for_each(|(column, scale)| column.iter_mut().for_each(|x| *x /= scale));
            Ok(())
        });
        Ok(Affine { weight, ..down })
    }

    /// Gains become what they multiply by, and rotary pairs become the two halves of a head.
    fn in_decoder_terms(&self, role: Role, affine: Affine) -> Affine {
        if role.is_norm() && self.config.gains_less_one {
            return Affine { weight: affine.weight.plus_one(), ..affine };
        }
        if matches!(role, Role::Query | Role::Key) && self.config.rotary_in_pairs {
            let (head, turning) = (self.config.head_width(), Rotary::width(self.config));
            let within = (0..turning).step_by(2).chain((1..turning).step_by(2)).chain(turning..head);
            let rows = (0..affine.weight.rows())
                .step_by(head)
                .cartesian_product(within)
                .map(|(first, row)| first + row)
                .collect_vec();
            return affine.map(|weight| weight.pick(rows.clone()));
        }
        affine
    }
}

fn check_shape(affine: &Affine, (rows, columns): (usize, usize)) -> Result<()> {
    let check = |weight: &Weight, columns| {
        ensure!(
            (weight.rows(), weight.columns()) == (rows, columns),
            BadCheckpoint,
            "tensor {} is {} x {}, but config.json calls for {rows} x {columns}",
            weight.name(),
            weight.rows(),
            weight.columns()
        );
        Ok(())
    };
    check(&affine.weight, columns).and_then(|()| affine.bias.iter().try_for_each(|bias| check(bias, 1)))
}
