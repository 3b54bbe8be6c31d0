//! Instructions that not every processor has: the hot loops are compiled with and without them, and chosen at run time.
#![allow(unsafe_code)]
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unreachable_code, unused_variables))]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::{Add, BitAnd, BitOr, BitXor, Shl, Shr, Sub};

/// What this processor can do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cpu {
    /// Only `detect` sets it, and the `unsafe` blocks here rely on that.
    has_avx2: bool,
}

impl Cpu {
    pub const PORTABLE: Self = Self { has_avx2: false };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("movbe")
            && is_x86_feature_detected!("popcnt")
        {
            return Self { has_avx2: true };
        }
        Self::PORTABLE
    }

    /// Runs `work` as a function of its own, built for this processor. That reaches only what is always inlined into it.
    ///
    /// `given` is passed along as an argument, since the compiler knows more about one than about what a closure holds.
    #[inline(always)]
    pub fn run<T, R>(self, given: &T, work: impl FnOnce(Self, &T) -> R) -> R {
        #[inline(never)]
        fn portably<T, R>(given: &T, work: impl FnOnce(Cpu, &T) -> R) -> R {
            work(Cpu::PORTABLE, given)
        }
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            #[target_feature(enable = "avx2,bmi1,bmi2,movbe,popcnt")]
            #[inline(never)]
            fn with_avx2<T, R>(given: &T, work: impl FnOnce(Cpu, &T) -> R) -> R {
                work(Cpu { has_avx2: true }, given)
            }
            // SAFETY: `detect` has found all those features.
            return unsafe { with_avx2(given, work) };
        }
        portably(given, work)
    }

    /// Four words of zero, if the processor can work on four at once.
    #[inline(always)]
    pub fn quad(self) -> Option<Quad> {
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            return Some(Quad(bytemuck::Zeroable::zeroed()));
        }
        None
    }
}

/// Four words that are worked on at once, with wrapping arithmetic. Each comes from another, and the first from
/// `Cpu::quad`, so there is none where the instructions are missing.
#[derive(Clone, Copy)]
pub(crate) struct Quad(
    #[cfg(target_arch = "x86_64")] __m256i,
    #[cfg(not(target_arch = "x86_64"))] std::convert::Infallible,
);

/// Evaluates AVX2 intrinsics, on the strength of a `Quad`.
macro_rules! avx2 {
    ($proof:ident, $body:expr) => {{
        #[cfg(not(target_arch = "x86_64"))]
        match $proof.0 {}
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a `Quad` exists only where AVX2 does, and none of these intrinsics takes a pointer.
        unsafe {
            $body
        }
    }};
}

impl Quad {
    #[inline(always)]
    pub fn of(self, words: [u64; 4]) -> Self {
        let [a, b, c, d] = words.map(u64::cast_signed);
        avx2!(self, Self(_mm256_setr_epi64x(a, b, c, d)))
    }

    /// The first and the second little-endian word of each of four runs of bytes.
    #[inline(always)]
    pub fn columns(self, rows: [[u8; 16]; 4]) -> [Self; 2] {
        avx2!(self, {
            let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(rows);
            let (even, odd) = (_mm256_setr_m128i(a, c), _mm256_setr_m128i(b, d));
            [Self(_mm256_unpacklo_epi64(even, odd)), Self(_mm256_unpackhi_epi64(even, odd))]
        })
    }

    #[inline(always)]
    pub fn words(self) -> [u64; 4] {
        bytemuck::cast(self.0)
    }

    /// Bit `n` is the top bit of word `n`.
    #[inline(always)]
    pub fn signs(self) -> u32 {
        avx2!(self, _mm256_movemask_pd(_mm256_castsi256_pd(self.0)) as u32)
    }

    /// All ones in each word that equals the other's.
    #[inline(always)]
    pub fn equals(self, other: impl Operand) -> Self {
        avx2!(self, Self(_mm256_cmpeq_epi64(self.0, other.beside(self).0)))
    }

    /// The whole product of the two lower halves.
    #[inline(always)]
    pub fn times_low(self, other: impl Operand) -> Self {
        // The compiler turns the intrinsic into a full multiplication when it moves a factor out of a loop.
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2")]
        #[inline]
        fn multiply(a: __m256i, b: __m256i) -> __m256i {
            let product;
            // SAFETY: the instruction reads two registers and writes a third.
            unsafe {
                std::arch::asm!(
                    "vpmuludq {}, {}, {}", lateout(ymm_reg) product, in(ymm_reg) a, in(ymm_reg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            product
        }
        avx2!(self, Self(multiply(self.0, other.beside(self).0)))
    }

    #[inline(always)]
    pub fn times(self, factor: u64) -> Self {
        self.times_low(factor) + (((self >> 32).times_low(factor) + self.times_low(factor >> 32)) << 32)
    }
}

/// A `Quad`, or one word that stands for four of the same.
pub(crate) trait Operand: Copy {
    fn beside(self, other: Quad) -> Quad;
}

impl Operand for Quad {
    #[inline(always)]
    fn beside(self, _: Quad) -> Quad {
        self
    }
}

impl Operand for u64 {
    #[inline(always)]
    fn beside(self, other: Quad) -> Quad {
        other.of([self; 4])
    }
}

macro_rules! operators {
    ($($operator:ident, $method:ident, $intrinsic:ident;)*) => {$(
        impl<T: Operand> $operator<T> for Quad {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                avx2!(self, Self($intrinsic(self.0, other.beside(self).0)))
            }
        }
    )*};
}

operators! {
    Add, add, _mm256_add_epi64;
    Sub, sub, _mm256_sub_epi64;
    BitAnd, bitand, _mm256_and_si256;
    BitOr, bitor, _mm256_or_si256;
    BitXor, bitxor, _mm256_xor_si256;
    Shl, shl, _mm256_sllv_epi64;
    Shr, shr, _mm256_srlv_epi64;
}
