//! A registered model's page.

use serde::Deserialize;

use crate::{
    checkpoint::{Card, Outline},
    domain::{Digest, Manifest, ModelName},
    report::{
        Document,
        plot::{Axis, Plot, Style},
        wording::{count, list, several},
    },
};

/// What the page reads of a registration.
#[derive(Deserialize)]
pub struct Registered {
    name: ModelName,
    source: ModelName,
    digest: Digest,
    reference: bool,
    #[serde(flatten)]
    outline: Outline,
    files: Manifest,
    #[serde(default)]
    card: Card,
}

pub fn page(Registered { name, source, digest, reference, outline, files, card }: Registered) -> Document {
    let mut page = Document::new(format!("{name} is registered{}", if reference { " as a reference" } else { "" }));
    page.finding.push(format!(
        "It is a {} model of {} parameters, with {} of width {}. Every weight was read and found finite.",
        outline.family,
        count(outline.parameters),
        several(outline.layers, "layer"),
        count(outline.width)
    ));
    page.finding.extend(reference.then(|| "Attributions compare suspects with it by default.".into()));
    let facts = [
        ("Source", source.to_string()),
        ("Digest", digest.to_string()),
        ("Stored as", format!("{}, {}", outline.format, outline.precision)),
        ("Neurons in the widest layer", count(outline.neurons)),
        ("Tokens", count(outline.vocabulary)),
        ("Declared licence", list(card.license)),
        ("Declared base", list(card.base_models)),
    ];
    let (files, names) = (files.files(), Axis::names("file", files.files().iter().take(40).map(|file| &file.name)));
    let sizes = files.iter().take(40).enumerate().map(|(row, file)| (file.size as f64 / 1e6, row));
    page.section("The model")
        .plot(
            Plot::new("files", "Its files", Axis::linear("megabytes").spanning(0.0, 0.0), names)
                .with("size", Style::Bars, 0, sizes)
                .caption("These make its digest."),
        )
        .table("Facts", ["What", "Value"], facts.map(|(what, value)| [what.into(), value]))
        .table(
            "Files",
            ["Name", "Bytes", "Hash"],
            files.iter().map(|file| [file.name.clone(), count(file.size), file.sha256.to_string()]),
        );
    page.limits(["A licence and a base are shown as the model declares them. An attribution checks the base."]);
    page
}
