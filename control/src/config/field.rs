//! Lets serde read a YAML tree, with errors that name the key and its line.

use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Expected, IntoDeserializer, Visitor};

use super::error::{Fault, likely_meant, quoted};
use super::yaml::{Entry, Node, Value, boolean, integer};

/// Fields that Kubernetes has, that we skip, and that look like misspellings of ones that we read.
const LOOKALIKES: [&str; 3] = ["podCIDRs", "externalID", "nodeInfo"];

/// A node of the tree, and where it stands.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    node: &'a Node<'a>,
    place: Place<'a>,
}

#[derive(Clone)]
enum Place<'a> {
    /// In the config, under this path. `[]` stands for an item of a list, and `*` for a name that the user chooses.
    Config(String),
    /// In a manifest, under this key. A manifest has too many values to make a path for each.
    Manifest(&'a str),
}

/// These faults have no line, which tells the [`Field`] that meets one to say where it lies.
impl de::Error for Fault {
    fn custom<T: Display>(remedy: T) -> Self {
        Self::anywhere(remedy.to_string())
    }

    fn missing_field(key: &'static str) -> Self {
        Self::anywhere(format!("has no `{key}`"))
    }
}

impl<'a> Field<'a> {
    pub fn config(node: &'a Node<'a>) -> Self {
        Self { node, place: Place::Config(String::new()) }
    }

    pub fn manifest(kind: &'a str, node: &'a Node<'a>) -> Self {
        Self { node, place: Place::Manifest(kind) }
    }

    /// `key` is the node's key as a manifest names it, and `step` what it adds to a config's path.
    fn child(&self, node: &'a Node<'a>, key: Option<&'a str>, step: impl Display) -> Self {
        let place = match &self.place {
            Place::Config(path) => Place::Config(format!("{path}{step}")),
            Place::Manifest(outer) => Place::Manifest(key.unwrap_or(outer)),
        };
        Self { node, place }
    }

    fn value_of(&self, entry: &'a Entry<'a>) -> Self {
        self.child(&entry.value, Some(entry.key()), format_args!(".{}", entry.key()))
    }

    /// The value under a path such as `snat.ports`. A key with no value counts as absent.
    pub fn get(&self, path: &str) -> Option<Self> {
        let step = |field: Self, key| field.keys().find(|(found, _)| *found == key).map(|(_, value)| value);
        path.split('.').try_fold(self.clone(), step).filter(|field| !field.is_null())
    }

    /// The value under `path` if it is given, else this one, so that a fault is shown as near as can be.
    pub fn at(&self, path: &str) -> Self {
        self.get(path).unwrap_or_else(|| self.clone())
    }

    pub fn is_null(&self) -> bool {
        self.node.is_null()
    }

    /// The items of a list.
    pub fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let list = self.clone();
        self.node.items().iter().map(move |item| list.child(item, None, "[]"))
    }

    /// The entries of a mapping whose keys are fixed.
    pub fn keys(&self) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        let map = self.clone();
        self.node.entries().iter().map(move |entry| (entry.key(), map.value_of(entry)))
    }

    /// The entries of a mapping whose keys the user chooses.
    pub fn named(&self) -> impl Iterator<Item = (Self, Self)> + use<'a> {
        let map = self.clone();
        self.node
            .entries()
            .iter()
            .map(move |entry| (map.child(&entry.name, None, ".*"), map.child(&entry.value, Some(entry.key()), ".*")))
    }

    /// What a message calls it.
    pub fn name(&self) -> String {
        match &self.place {
            Place::Manifest(key) => format!("`{key}`"),
            Place::Config(path) if path.is_empty() => "the config".into(),
            Place::Config(path) => match path.strip_suffix("[]").or(path.strip_suffix(".*")) {
                Some(parent) => format!("an entry of `{}`", parent[1..].replace("[]", "")),
                None => format!("`{}`", path[1..].replace("[]", "")),
            },
        }
    }

    pub fn fault(&self, message: impl Into<String>) -> Fault {
        Fault::at(self.node.line, message)
    }

    pub fn expected(&self, what: impl Display) -> Fault {
        self.fault(format!("{} is {}; write {what}", self.name(), self.node.describe()))
    }

    fn scalar<T>(&self, what: impl Display, parse: impl FnOnce(&'a str) -> Option<T>) -> Result<T, Fault> {
        self.node.text().and_then(parse).ok_or_else(|| self.expected(what))
    }

    /// The config has no unknown keys. A manifest may, as Kubernetes keeps adding them, but no near misses: no API
    /// server has checked it, and a misspelt `loadBalancerSourceRanges` would open a Service to all.
    fn check_key(&self, entry: &Entry, known: &[&str]) -> Result<(), Fault> {
        let key = entry.key();
        if known.contains(&key) {
            return Ok(());
        }
        let message = match (&self.place, likely_meant(key, known.iter().copied())) {
            (Place::Config(_), Some(meant)) => format!(" in {}; did you mean `{meant}`?", self.name()),
            (Place::Config(_), None) => format!(" in {}; the keys here are {}", self.name(), known.join(", ")),
            (Place::Manifest(_), Some(meant)) if !LOOKALIKES.contains(&key) => format!("; did you mean `{meant}`?"),
            (Place::Manifest(_), _) => return Ok(()),
        };
        Err(Fault::at(entry.line(), format!("unknown key {}{message}", quoted(key))))
    }
}

impl<'de> IntoDeserializer<'de, Fault> for Field<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for Field<'de> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = self.scalar("a single value", Some)?;
        visitor.visit_borrowed_str(text).map_err(|fault: Fault| self.expected(fault))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_bool(self.scalar("`true` or `false`", boolean)?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_i64(self.scalar("a whole number in plain digits", integer)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let what = format!("`{}`", words.join("` or `"));
        let word = self.scalar(what, |text| Some(text.trim()).filter(|text| words.contains(text)))?;
        visitor.visit_enum(word.into_deserializer())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Value::List(_) = self.node.value else { return Err(self.expected("a list, as in `[a, b]`")) };
        visitor.visit_seq(SeqDeserializer::new(self.items()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Value::Map(_) = self.node.value else { return Err(self.expected("a mapping, as in `key: value`")) };
        visitor.visit_map(MapDeserializer::new(self.named()))
    }

    /// A key with no value counts as absent. A struct with required keys gives an example as its `expecting`.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let example = match (&self.node.value, &self.place) {
            (Value::Map(_), Place::Manifest(_)) => String::new(),
            (Value::Map(_) | Value::Null, Place::Config(_)) => (&visitor as &dyn Expected).to_string(),
            (_, Place::Manifest(_)) => return Err(self.expected("a mapping, as in `key: value`")),
            _ => return Err(self.expected(format!("a mapping with keys out of {}", known.join(", ")))),
        };
        self.node.entries().iter().try_for_each(|entry| self.check_key(entry, known))?;
        let given = MapDeserializer::new(self.keys().filter(|(_, value)| !value.is_null()));
        visitor.visit_map(given).map_err(|fault: Fault| match fault.line {
            None => self.fault(format!("{} {fault}; add it, as in `{example}`", self.name())),
            Some(_) => fault,
        })
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct identifier
    }
}
