//! Turns YAML into a tree that remembers its lines, within limits on size, depth and aliases.

use std::borrow::Cow;
use std::rc::Rc;

use ahash::{AHashMap, AHashSet};
use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, StrInput, Tag};

use super::error::{Fault, quoted};

const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 4_000_000;
/// How many values the aliases of one file may stand for. A long text counts once for every 64 bytes.
const MAX_ALIASED: usize = 250_000;

#[derive(Clone, Debug)]
pub(crate) struct Node<'a> {
    pub line: u32,
    pub value: Value<'a>,
}

/// A scalar stays text until its reader says what it should be, so `no` can be a name and `010` is never eight.
#[derive(Clone, Debug)]
pub(crate) enum Value<'a> {
    Null,
    Scalar(Cow<'a, str>),
    List(Rc<[Node<'a>]>),
    Map(Rc<[Entry<'a>]>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry<'a> {
    /// Always a scalar.
    pub name: Node<'a>,
    pub value: Node<'a>,
}

impl Entry<'_> {
    pub fn key(&self) -> &str {
        self.name.text().unwrap_or_default()
    }

    pub fn line(&self) -> u32 {
        self.name.line
    }
}

impl<'a> Node<'a> {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(text) => Some(text),
            _ => None,
        }
    }

    pub fn items(&self) -> &[Node<'a>] {
        match &self.value {
            Value::List(items) => items,
            _ => &[],
        }
    }

    pub fn entries(&self) -> &[Entry<'a>] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node<'a>> {
        self.entries().iter().find(|entry| entry.key() == key).map(|entry| &entry.value)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// What this is, to follow "is" in a message.
    pub fn describe(&self) -> String {
        match &self.value {
            Value::Null => "empty".into(),
            Value::Scalar(text) => quoted(text),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        }
    }
}

/// The spellings of YAML 1.1, which Kubernetes reads too.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

pub(super) fn integer(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    if digits.len() > 1 && digits.starts_with('0') {
        // Octal in YAML 1.1 and decimal in 1.2.
        return None;
    }
    // Helm writes a million as 1e+06.
    let scientific = || text.parse::<f64>().ok().filter(|n| text.contains(['e', 'E']) && n.fract() == 0.0);
    text.strip_suffix(".0").unwrap_or(text).parse().ok().or_else(|| scientific().map(|n| n as i64))
}

/// The documents of a text that are not empty. Stop at the first error.
pub(crate) struct Documents<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: AHashMap<usize, Anchored<'a>>,
    values: usize,
    aliased: usize,
    /// The size that the text so far would have with its aliases written out.
    weight: usize,
    deepest: usize,
}

struct Anchored<'a> {
    node: Node<'a>,
    weight: usize,
    height: usize,
}

impl<'a> Iterator for Documents<'a> {
    type Item = Result<Node<'a>, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.values = 0;
            match self.node(0) {
                Ok(Some(node)) if node.is_null() => {}
                other => return other.transpose(),
            }
        }
    }
}

impl<'a> Documents<'a> {
    pub fn new(text: &'a str) -> Self {
        let parser = Parser::new_from_str(text);
        Self { parser, anchors: AHashMap::new(), values: 0, aliased: 0, weight: 0, deepest: 0 }
    }

    /// The next node, or `None` at the end of the enclosing collection or of the text.
    fn node(&mut self, depth: usize) -> Result<Option<Node<'a>>, Fault> {
        let (event, line) = loop {
            match self.parser.next() {
                None | Some(Ok((Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _))) => return Ok(None),
                Some(Ok((event, span))) if event.is_node() => break (event, span.start.line() as u32),
                Some(Ok(_)) => {}
                // The scanner reads ahead, and so may meet its own, wider limit first.
                Some(Err(error)) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) => {
                    return Err(too_deep(error.marker().line() as u32));
                }
                Some(Err(error)) => {
                    let (line, column) = (error.marker().line() as u32, error.marker().col() + 1);
                    let cause = error.info();
                    let message = format!("not valid YAML at column {column}: {cause}; correct the syntax there");
                    return Err(Fault::at(line, message));
                }
            }
        };
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(Fault::at(line, format!("the document has more than {MAX_VALUES} values; split it")));
        }
        let (weight_before, deepest_before) = (self.weight, std::mem::take(&mut self.deepest));
        self.weight += 1;
        self.reach(depth, line)?;
        let is_string = check_tag(event.tag(), line)?;
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar { value, style, .. } => {
                self.weight += value.len() / 64;
                let is_null = matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                if is_null && matches!(style, ScalarStyle::Plain { .. }) && !is_string {
                    Value::Null
                } else {
                    Value::Scalar(value)
                }
            }
            Event::SequenceStart { .. } => {
                let mut items = Vec::new();
                while let Some(item) = self.node(depth + 1)? {
                    items.push(item);
                }
                Value::List(items.into())
            }
            Event::MappingStart { .. } => self.mapping(depth + 1)?,
            alias => self.alias(alias.alias_id(), depth, line)?,
        };
        let node = Node { line, value };
        if let Some(id) = anchor {
            let (weight, height) = (self.weight - weight_before, self.deepest - depth);
            self.anchors.insert(id, Anchored { node: node.clone(), weight, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(Some(node))
    }

    fn reach(&mut self, depth: usize, line: u32) -> Result<(), Fault> {
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH { Err(too_deep(line)) } else { Ok(()) }
    }

    fn alias(&mut self, id: Option<usize>, depth: usize, line: u32) -> Result<Value<'a>, Fault> {
        let Some(anchored) = id.and_then(|id| self.anchors.get(&id)) else {
            return Err(Fault::at(line, "an alias stands inside the value that it names; write the value out"));
        };
        let (value, height) = (anchored.node.value.clone(), anchored.height);
        self.weight += anchored.weight;
        self.aliased += anchored.weight;
        if self.aliased > MAX_ALIASED {
            return Err(Fault::at(line, format!("aliases expand past the limit of {MAX_ALIASED} values; use fewer")));
        }
        self.reach(depth + height, line)?;
        Ok(value)
    }

    fn mapping(&mut self, depth: usize) -> Result<Value<'a>, Fault> {
        let mut entries = Vec::new();
        while let Some(mut name) = self.node(depth)? {
            let line = name.line;
            match name.value {
                Value::Scalar(_) => {}
                Value::Null => name.value = Value::Scalar("null".into()),
                _ => {
                    return Err(Fault::at(
                        line,
                        "a key is a list or a mapping; if this is a template, render it first",
                    ));
                }
            }
            let value = self.node(depth)?.filter(|value| !value.is_null());
            entries.push(Entry { name, value: value.unwrap_or(Node { line, value: Value::Null }) });
        }
        check_unique(&entries)?;
        merge(&mut entries)?;
        Ok(Value::Map(entries.into()))
    }
}

fn too_deep(line: u32) -> Fault {
    Fault::at(line, format!("values are nested deeper than the limit of {MAX_DEPTH}; flatten them"))
}

/// Whether the tag makes its value a string.
fn check_tag(tag: Option<&Tag>, line: u32) -> Result<bool, Fault> {
    let Some(tag) = tag else { return Ok(false) };
    match tag.core_suffix() {
        Some(suffix) => Ok(suffix == "str"),
        None => {
            Err(Fault::at(line, format!("the tag {} is not supported; write the value out", quoted(&tag.original()))))
        }
    }
}

fn check_unique(entries: &[Entry]) -> Result<(), Fault> {
    let mut lines = AHashMap::with_capacity(entries.len());
    for entry in entries {
        if let Some(first) = lines.insert(entry.key(), entry.line()) {
            let message = format!("the key {} is already given on line {first}; keep one", quoted(entry.key()));
            return Err(Fault::at(entry.line(), message));
        }
    }
    Ok(())
}

/// Resolves `<<`: a mapping's own keys win, then those of the first mapping merged in.
fn merge(entries: &mut Vec<Entry>) -> Result<(), Fault> {
    let Some(at) = entries.iter().position(|entry| entry.key() == "<<") else { return Ok(()) };
    let merged = entries.remove(at).value;
    let sources = match &merged.value {
        Value::List(items) => items,
        _ => std::slice::from_ref(&merged),
    };
    let mut seen: AHashSet<_> = entries.iter().map(|entry| entry.key().to_owned()).collect();
    for source in sources {
        if !matches!(source.value, Value::Map(_)) {
            return Err(Fault::at(source.line, format!("`<<` is {}; give it a mapping to merge", source.describe())));
        }
        entries.extend(source.entries().iter().filter(|entry| seen.insert(entry.key().to_owned())).cloned());
    }
    Ok(())
}
