//! Lets serde read a YAML tree, with errors that name the key and its line.

use std::fmt::Display;

use serde::de::value::{BorrowedStrDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, IntoDeserializer, Visitor};

use crate::config::error::{Fault, likely_meant, quoted};
use crate::config::yaml::{Node, Value};

/// Fields that Kubernetes has, that we skip, and that look like misspellings of ones that we read.
const LOOKALIKES: [&str; 3] = ["podCIDRs", "externalID", "nodeInfo"];

impl de::Error for Fault {
    fn custom<T: Display>(message: T) -> Self {
        Self::anywhere(message.to_string())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tree<'de> {
    pub key: &'de str,
    pub node: &'de Node<'de>,
}

impl Tree<'_> {
    fn expected(self, what: &str) -> Fault {
        Fault::at(self.node.line, format!("`{}` is {}; write {what}", self.key, self.node.describe()))
    }
}

impl<'de> IntoDeserializer<'de, Fault> for Tree<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for Tree<'de> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_borrowed_str(self.node.text().ok_or_else(|| self.expected("a single value"))?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_bool(self.node.boolean().ok_or_else(|| self.expected("`true` or `false`"))?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_i64(self.node.integer().ok_or_else(|| self.expected("a whole number in plain digits"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Value::List(items) = &self.node.value else { return Err(self.expected("a list, as in `[a, b]`")) };
        visitor.visit_seq(SeqDeserializer::new(items.iter().map(|node| Tree { key: self.key, node })))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Value::Map(entries) = &self.node.value else { return Err(self.expected("a mapping, as in `key: value`")) };
        let pairs =
            entries.iter().map(|e| (BorrowedStrDeserializer::new(&e.key), Tree { key: &e.key, node: &e.value }));
        visitor.visit_map(MapDeserializer::new(pairs))
    }

    /// Unknown fields pass, as Kubernetes keeps adding them. Near misses do not: no API server has checked a
    /// manifest, and a misspelt `loadBalancerSourceRanges` would open a Service to all.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        for entry in self.node.entries() {
            if !fields.contains(&&*entry.key)
                && !LOOKALIKES.contains(&&*entry.key)
                && let Some(meant) = likely_meant(&entry.key, fields.iter().copied())
            {
                return Err(Fault::at(
                    entry.line,
                    format!("unknown key {}; did you mean `{meant}`?", quoted(&entry.key)),
                ));
            }
        }
        self.deserialize_map(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct enum identifier
    }
}
