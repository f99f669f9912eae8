//! Reads a pickle as data. Nothing in it is ever called: a call is only recorded, and only if it
//! names one of the few constructors that a state dict is made of.
//!
//! Objects refer to each other by index, so cycles and shared parts cost nothing.

use std::{collections::HashMap, io::BufRead};

use crate::domain::{Code, Error, Result, ensure, fail};

/// A state dict takes about 30 steps and 150 bytes a tensor.
const MAX_STEPS: usize = 1 << 22;
const MAX_BYTES: u64 = 32 << 20;

pub type Id = usize;

#[derive(Debug, PartialEq)]
pub enum Object {
    /// None, a float or bytes: nothing that locates a tensor.
    Unused,
    Number(i64),
    Text(String),
    /// A tuple or a list.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// The last part of an allowed name.
    Global(String),
    Call(Id, Id),
    Persistent(Id),
}

pub struct Pickle {
    objects: Vec<Object>,
    pub root: Id,
}

fn is_allowed(module: &str, name: &str) -> bool {
    const TYPES: [&str; 6] = ["float", "bfloat", "int", "uint", "bool", "complex"];
    match module {
        "collections" => name == "OrderedDict",
        "torch._utils" => {
            matches!(name, "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3")
                || matches!(name, "_rebuild_parameter" | "_rebuild_parameter_with_state")
        }
        "torch._tensor" => name == "_rebuild_from_type_v2",
        "torch.nn.parameter" => matches!(name, "Parameter" | "Buffer"),
        "torch" | "torch.storage" => {
            let is_type = |kind: &&str| {
                name.strip_prefix(kind).is_some_and(|rest| !rest.starts_with(|c: char| !c.is_ascii_digit()))
            };
            name.ends_with("Storage") || matches!(name, "Size" | "Tensor") || TYPES.iter().any(is_type)
        }
        _ => false,
    }
}

fn damaged() -> Error {
    Code::BadCheckpoint.because("its pickle is damaged or truncated; fetch it again")
}

struct Machine<R> {
    input: std::io::Take<R>,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead> Machine<R> {
    fn bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        ensure!(length <= self.input.limit(), TooLarge, "its pickle is over {} MiB", MAX_BYTES >> 20);
        let mut bytes = vec![0; length as usize];
        std::io::Read::read_exact(&mut self.input, &mut bytes).map_err(|_| damaged())?;
        Ok(bytes)
    }

    fn unsigned(&mut self, size: u64) -> Result<u64> {
        Ok(self.bytes(size)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes after their length, which takes `size` bytes.
    fn counted(&mut self, size: u64) -> Result<Vec<u8>> {
        let length = self.unsigned(size)?;
        self.bytes(length)
    }

    fn text(&mut self, size: u64) -> Result<Object> {
        Ok(Object::Text(String::from_utf8_lossy(&self.counted(size)?).into()))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        self.input.read_line(&mut line).map_err(|_| damaged())?;
        line.strip_suffix('\n').map(String::from).ok_or_else(damaged)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(damaged)
    }

    fn pop_from(&mut self, depth: Option<usize>) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(depth.filter(|depth| *depth <= self.stack.len()).ok_or_else(damaged)?))
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        self.pop_from(self.stack.len().checked_sub(count))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop();
        self.pop_from(mark)
    }

    fn extend_top(&mut self, items: Vec<Id>) -> Result<()> {
        match self.stack.last().map(|&top| &mut self.objects[top]) {
            Some(Object::List(all) | Object::Dict(all)) => all.extend(items),
            _ => return Err(damaged()),
        }
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<()> {
        self.memo.insert(key, *self.stack.last().ok_or_else(damaged)?);
        Ok(())
    }

    fn global(module: &str, name: &str) -> Result<Object> {
        ensure!(
            is_allowed(module, name),
            BadCheckpoint,
            "its pickle would call {:?}, and code in a checkpoint is never run; save a plain state dict, or safetensors",
            format!("{module}.{name}").chars().take(100).collect::<String>()
        );
        Ok(Object::Global(name.into()))
    }

    /// Runs an instruction that makes no new object. False if `code` is another.
    fn rearrange(&mut self, code: u8) -> Result<bool> {
        match code {
            0x80 => drop(self.bytes(1)?),
            0x95 => drop(self.bytes(8)?),
            b'(' => self.marks.push(self.stack.len()),
            // An object's state is such as a state dict's version notes.
            b'b' | b'0' => drop(self.pop()?),
            b'a' | b's' => self.pop_many(if code == b'a' { 1 } else { 2 }).and_then(|items| self.extend_top(items))?,
            b'e' | b'u' => self.pop_marked().and_then(|items| self.extend_top(items))?,
            b'q' | b'r' => self.unsigned(if code == b'q' { 1 } else { 4 }).and_then(|key| self.remember(key))?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'h' | b'j' => {
                let key = self.unsigned(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(damaged)?);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn make(&mut self, code: u8) -> Result<Object> {
        Ok(match code {
            b'N' => Object::Unused,
            b'G' => self.bytes(8).map(|_| Object::Unused)?,
            b'C' | b'B' => self.counted(if code == b'C' { 1 } else { 4 }).map(|_| Object::Unused)?,
            0x88 | 0x89 => Object::Number((code == 0x88).into()),
            b'K' | b'M' => Object::Number(self.unsigned(if code == b'K' { 1 } else { 2 })? as i64),
            b'J' => Object::Number((self.unsigned(4)? as i32).into()),
            0x8a => {
                let bytes = self.counted(1)?;
                let sign = if bytes.last().is_some_and(|last| *last >= 0x80) { -1 } else { 0 };
                Object::Number(bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte)))
            }
            b'U' | 0x8c => self.text(1)?,
            b'T' | b'X' => self.text(4)?,
            b')' | b']' => Object::List(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' => Object::List(self.pop_marked()?),
            0x85..=0x87 => Object::List(self.pop_many(usize::from(code - 0x84))?),
            b'Q' => Object::Persistent(self.pop()?),
            b'c' | b'i' => Self::global(&self.line()?, &self.line()?)?,
            0x93 => match self.pop_many(2)?.iter().map(|&id| &self.objects[id]).collect::<Vec<_>>()[..] {
                [Object::Text(module), Object::Text(name)] => Self::global(module, name)?,
                _ => return Err(damaged()),
            },
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match &self.objects[function] {
                    Object::Global(name) if name == "OrderedDict" => Object::Dict(Vec::new()),
                    _ => Object::Call(function, arguments),
                }
            }
            _ => fail!(BadCheckpoint, "it is not a PyTorch state dict: its pickle has the instruction {code:#04x}"),
        })
    }
}

impl Pickle {
    /// Reads one pickle, and leaves `input` just after it.
    pub fn read(input: impl BufRead) -> Result<Self> {
        let (objects, stack, marks, memo) = Default::default();
        let mut machine = Machine { input: input.take(MAX_BYTES), objects, stack, marks, memo };
        for _ in 0..MAX_STEPS {
            let code = machine.unsigned(1)? as u8;
            if code == b'.' {
                return Ok(Self { root: machine.pop()?, objects: machine.objects });
            }
            if !machine.rearrange(code)? {
                let object = machine.make(code)?;
                machine.stack.push(machine.objects.len());
                machine.objects.push(object);
            }
        }
        fail!(TooLarge, "its pickle has over {MAX_STEPS} instructions")
    }

    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id]
    }

    /// The items of a list, a tuple or a `torch.Size`.
    pub fn list(&self, id: Id) -> Option<&[Id]> {
        let plain = |id| if let Object::List(items) = self.get(id) { Some(items.as_slice()) } else { None };
        match self.get(id) {
            Object::Call(function, arguments) if self.text(*function) == Some("Size") => {
                plain(*plain(*arguments)?.first()?)
            }
            _ => plain(id),
        }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Global(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<usize> {
        if let Object::Number(number) = self.get(id) { usize::try_from(*number).ok() } else { None }
    }
}
