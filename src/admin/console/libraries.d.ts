// As much of Preact and htm as the console uses. `index.html` maps these names to `vendor`.

declare module "preact" {
  export type View = VNode | string | number | boolean | null | undefined | View[];
  export interface VNode {
    readonly type: unknown;
  }
  export function h<P>(
    type: (props: P) => View,
    props: NoInfer<P> & { key?: string },
    ...children: View[]
  ): VNode;
  export function h(type: string, props: object | null, ...children: View[]): VNode;
  export function render(view: View, parent: Element): void;
}

declare module "preact/hooks" {
  export function useState<T>(first: T | (() => T)): [T, (next: T | ((last: T) => T)) => void];
  export function useEffect(effect: () => unknown, inputs: unknown[]): void;
  export function useLayoutEffect(effect: () => unknown, inputs: unknown[]): void;
  export function useMemo<T>(make: () => T, inputs: unknown[]): T;
  export function useRef<T>(first: T): { current: T };
}

declare module "htm" {
  import type { View } from "preact";
  const htm: {
    bind(
      make: (tag: string, props: Record<string, unknown> | null, ...children: View[]) => View,
    ): (template: TemplateStringsArray, ...values: unknown[]) => View;
  };
  export default htm;
}
