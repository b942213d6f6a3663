//! Reads a pickle as data. Nothing in it is imported or called: a call only becomes an object that records it.

use std::collections::HashMap;
use std::io::Read;

/// Objects refer to each other by index, so no pickle can nest or repeat its way to a large tree.
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object {
    /// A value that has no bearing on tensors.
    Other,
    Integer(i64),
    Text(String),
    /// A tuple, a list, or a dictionary's keys and values by turns.
    Items(Vec<Id>),
    /// `module.name`.
    Global(String),
    Call {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
    },
    Persistent(Id),
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

/// That of a checkpoint with 100,000 tensors is about 15 MB.
const MAX_BYTES: u64 = 64 << 20;
const MAX_OBJECTS: usize = 4 << 20;
const DAMAGED: &str = "its pickle is damaged or cut off";

struct Machine<R> {
    input: R,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Pickle {
    /// Reads no further than its end. `check` may refuse a global.
    pub fn read(input: impl Read, check: fn(&str) -> Result<(), String>) -> Result<Self, String> {
        let input = input.take(MAX_BYTES);
        let mut machine =
            Machine { input, objects: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        loop {
            match machine.number(1).ok_or(DAMAGED)? as u8 {
                b'.' => return Ok(Self { root: machine.stack.pop().ok_or(DAMAGED)?, objects: machine.objects }),
                _ if machine.objects.len() > MAX_OBJECTS => {
                    return Err(format!("its pickle has over {MAX_OBJECTS} objects"));
                }
                opcode @ (b'c' | 0x93) => {
                    let name = machine.global(opcode == b'c').ok_or(DAMAGED)?;
                    check(&name)?;
                    machine.push(Object::Global(name));
                }
                opcode => machine.run(opcode).ok_or_else(|| format!("{DAMAGED}, at the opcode {opcode:#04x}"))?,
            }
        }
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) | Object::Call { items, .. } = &self.objects[id] { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Global(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<usize> {
        if let Object::Integer(integer) = self.objects[id] { integer.try_into().ok() } else { None }
    }
}

impl<R: Read> Machine<R> {
    fn number(&mut self, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..size]).ok().map(|()| u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count, which has this `size`.
    fn counted(&mut self, size: usize) -> Option<Vec<u8>> {
        let (len, mut bytes) = (self.number(size)?, Vec::new());
        (self.input.by_ref().take(len).read_to_end(&mut bytes).ok()? as u64 == len).then_some(bytes)
    }

    fn global(&mut self, is_in_lines: bool) -> Option<String> {
        let mut part = || {
            if !is_in_lines {
                let Object::Text(text) = &self.objects[self.stack.pop()?] else { return None };
                return Some(text.chars().take(200).collect());
            }
            let bytes = std::iter::from_fn(|| self.number(1)).take_while(|&byte| byte != 10).take(200);
            Some(String::from_iter(bytes.map(|byte| char::from(byte as u8))))
        };
        let (first, second) = (part()?, part()?);
        Some(if is_in_lines { format!("{first}.{second}") } else { format!("{second}.{first}") })
    }

    fn push(&mut self, object: Object) {
        self.stack.push(self.objects.len());
        self.objects.push(object);
    }

    /// The last `count` of the stack, or all since its last mark.
    fn pop(&mut self, count: Option<usize>) -> Option<Vec<Id>> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count))?;
        (start <= self.stack.len()).then(|| self.stack.split_off(start))
    }

    fn extend(&mut self, count: Option<usize>) -> Option<()> {
        let more = self.pop(count)?;
        let (Object::Items(items) | Object::Call { items, .. }) = &mut self.objects[*self.stack.last()?] else {
            return None;
        };
        items.extend(more);
        Some(())
    }

    fn run(&mut self, opcode: u8) -> Option<()> {
        let size = |short: u8| if opcode == short { 1 } else { 4 };
        let object = match opcode {
            // The protocol's version, and the length of a frame.
            0x80 => return self.number(1).map(drop),
            0x95 => return self.number(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            b'q' | b'r' | 0x94 => {
                let slot = if opcode == 0x94 { self.memo.len() as u64 } else { self.number(size(b'q'))? };
                self.memo.insert(slot, *self.stack.last()?);
                return Some(());
            }
            b'h' | b'j' => {
                let slot = self.number(size(b'h'))?;
                self.stack.push(*self.memo.get(&slot)?);
                return Some(());
            }
            b'a' => return self.extend(Some(1)),
            b's' => return self.extend(Some(2)),
            b'e' | b'u' => return self.extend(None),
            // An object's attributes, such as a state dictionary's metadata.
            b'b' => return self.stack.pop().map(drop),
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => self.number(8).map(|_| Object::Other)?,
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 || bytes.last() >= Some(&0x80) => Object::Other,
                bytes => Object::Integer(bytes.iter().rfold(0, |high, &byte| high << 8 | i64::from(byte))),
            },
            b'X' | b'T' => Object::Text(String::from_utf8(self.counted(4)?).ok()?),
            0x8c | b'U' => Object::Text(String::from_utf8(self.counted(1)?).ok()?),
            b')' | b']' | b'}' => Object::Items(Vec::new()),
            b't' => Object::Items(self.pop(None)?),
            0x85..=0x87 => Object::Items(self.pop(Some(usize::from(opcode - 0x84)))?),
            b'Q' => Object::Persistent(self.stack.pop()?),
            b'R' => Object::Call { arguments: self.stack.pop()?, function: self.stack.pop()?, items: Vec::new() },
            _ => return None,
        };
        self.push(object);
        Some(())
    }
}
