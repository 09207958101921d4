//! Hashes that are long enough to stand for what they hash.

use core::fmt;
use core::hash::{Hash, Hasher};

use siphasher::sip128::{Hasher128, SipHasher13};

/// Identifies a computation. A constant has the same one in every plan of a model, so plans can share its packed form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(u128);

impl Fingerprint {
    pub fn of(identity: &impl Hash) -> Self {
        let mut hasher = Compacting { inner: SipHasher13::new(), pending: [0; _], len: 0 };
        identity.hash(&mut hasher);
        hasher.flush();
        Self(hasher.inner.finish128().as_u128())
    }
}

/// Thirty-two hexadecimal digits.
impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// A node is mostly small numbers in wide types. Hashing those as single bytes, many at a time, is far quicker.
struct Compacting {
    inner: SipHasher13,
    pending: [u8; 128],
    len: usize,
}

impl Compacting {
    fn flush(&mut self) {
        self.inner.write(&self.pending[..core::mem::take(&mut self.len)]);
    }
}

impl Hasher for Compacting {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        match self.pending.get_mut(self.len..self.len + bytes.len()) {
            Some(room) => {
                room.copy_from_slice(bytes);
                self.len += bytes.len();
            }
            None => {
                self.flush();
                self.inner.write(bytes);
            }
        }
    }

    /// No number's bytes are the start of another's.
    #[inline]
    fn write_u64(&mut self, number: u64) {
        self.write(&[number.min(255) as u8]);
        if number >= 255 {
            self.write(&number.to_le_bytes());
        }
    }

    #[inline]
    fn write_usize(&mut self, number: usize) {
        self.write_u64(number as u64);
    }

    fn finish(&self) -> u64 {
        unreachable!("a fingerprint takes all 128 bits")
    }
}
